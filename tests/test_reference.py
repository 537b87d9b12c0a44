"""The reference, the docstrings and the links agree with the code and the pages."""

import inspect
import pathlib
import re

import keras
import numpy as np
import pytest

import keras_dtensor as kd

ROOT = pathlib.Path(__file__).parents[1]


def signature(function):
    given = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for one in given.parameters.values()]
    return str(given.replace(parameters=bare, return_annotation=given.empty)).replace("'", '"')


def public(module, prefix):
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            yield from public(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value


@pytest.mark.engines("jax")
def test_the_reference_has_every_public_name_with_its_signature():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    listed = dict(re.findall(r"`(kd\.[\w.]+)(\(.*?\))?`", page))
    names = dict(public(kd, "kd"))
    assert listed.keys() == {*names, "kd.dtensor"}
    listed = {name: arguments for name, arguments in listed.items() if arguments}
    assert listed == {name: signature(names[name]) for name in listed}


DOCUMENTED = dict(public(kd, "kd")) | dict(public(kd.dtensor, "kd.dtensor"))
DOCUMENTED = {name: value for name, value in DOCUMENTED.items() if callable(value)}


@pytest.mark.engines("jax", "tf-xla")
@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstring_has_every_argument_and_an_example_that_runs(name, tmp_path, monkeypatch):
    value = DOCUMENTED[name]
    text = inspect.cleandoc(value.__doc__)
    if not (value is kd.Plan or (inspect.isclass(value) and issubclass(value, Exception))):
        listed = re.findall(
            r"^    \**(\w+): ", text.partition("\nArgs:\n")[2].split("\n\n")[0], re.M
        )
        arguments = list(inspect.signature(value).parameters)
        if name == "kd.dtensor.DVariable":  # TensorFlow's metaclass hides its signature
            arguments = list(inspect.signature(value.__init__).parameters)[1:]
        # Keras's own arguments are left to Keras's docstring.
        assert listed == (["learning_rate", "kwargs"] if "Adagrad" in name else arguments)
    (example,) = re.findall(r"Example:\n\n```python\n(.*?)```", text, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(example, {"keras": keras, "kd": kd, "np": np})


@pytest.mark.engines("jax")
def test_every_link_leads_somewhere():
    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            text = target.read_text("utf-8") if anchor and target.exists() else ""
            titles = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
            if not target.exists() or anchor not in ("", *anchors):
                broken.append((page.name, path, anchor))
    assert not broken
