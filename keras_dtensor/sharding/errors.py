"""The library's own exceptions."""

import reprlib

_short = reprlib.Repr()
_short.maxlevel, _short.maxstring, _short.maxother = 3, 80, 160
_short.maxlist = _short.maxtuple = _short.maxdict = 8


def brief(value: object) -> str:
    """A `repr` for a message, however large or deep the value."""
    return _short.repr(value)


class LayoutError(ValueError):
    """A mesh, layout or rule can't be applied.

    Example:

    ```python
    try:
        kd.Layout(("model",), kd.Mesh({"batch": 2}))
    except kd.LayoutError as error:
        print(error)
    ```
    """


class EngineError(RuntimeError):
    """The chosen engine can't run this computation.

    Example:

    ```python
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])
    try:
        model.predict(np.ones((4, 8)), distribution=kd.DataParallel())
    except kd.EngineError as error:
        print("try another engine:", error)
    ```
    """
