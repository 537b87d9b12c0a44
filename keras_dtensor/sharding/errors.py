"""The library's own exceptions."""


class LayoutError(ValueError):
    """A mesh, layout or rule can't be applied."""


class EngineError(RuntimeError):
    """The chosen engine can't run this computation."""
