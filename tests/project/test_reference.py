"""The reference is made from docstrings. So each public name needs a complete one, and its example must run."""

import doctest
import importlib
import inspect
import pkgutil
import re
import warnings
from pathlib import Path

import pytest

import curvgan

pytest.importorskip("tyro")

PAGES = Path(__file__).parents[2] / "docs" / "reference"
INDEX = (PAGES / "index.md").read_text(encoding="utf-8")
SET_UP, EXTRAS = re.findall(r"```py(?:thon)?\n(.*?)```", INDEX, re.DOTALL)
TEXT = "".join(page.read_text(encoding="utf-8") for page in sorted(PAGES.glob("*.md")))
LISTED = re.findall(r"^::: (\S+)", TEXT, re.MULTILINE)


def definitions(name):
    """Yield the functions and classes that one entry of the reference shows, with their public methods."""
    found = pkgutil.resolve_name(name)
    if inspect.ismodule(found):
        for member in found.__all__:
            yield from definitions(f"{name}.{member}")
    elif callable(found):
        yield name, found
        for member, method in inspect.getmembers(found, inspect.isfunction) if inspect.isclass(found) else ():
            # The reference shows only methods with a docstring of their own. Others, such as a method's direction, are
            # described in the class that they override.
            if not member.startswith("_") and method.__module__.startswith("curvgan") and method.__doc__:
                yield f"{name}.{member}", method


NAMES = {found: name for entry in reversed(LISTED) for name, found in definitions(entry)}
each_public_name = pytest.mark.parametrize("found", NAMES, ids=NAMES.values())


def test_every_exported_name_is_listed():
    modules = [curvgan, importlib.import_module("curvgan.studies")]
    for module in modules:
        for name in module.__all__:
            exported = getattr(module, name)
            if inspect.ismodule(exported):
                modules.append(exported)
            else:
                assert exported in NAMES or f"curvgan.{name}" in LISTED, name


@each_public_name
def test_a_docstring_has_the_arguments_the_result_and_an_example(found):
    text = inspect.getdoc(found)
    assert "Examples:" in text
    # Users do not construct the classes that they get as results, so those describe their attributes instead.
    if inspect.isclass(found) and ("Args:" not in text or issubclass(found, BaseException)):
        return
    signature = inspect.signature(found)
    described = re.findall(r"^    \*{0,2}(\w+): ", text, re.MULTILINE)
    assert [name for name in signature.parameters if name not in ("self", *described)] == []
    if inspect.isfunction(found) and signature.return_annotation not in (None, "None"):
        assert "Returns:" in text or text.startswith("Return ")


@each_public_name
def test_an_example_runs(found, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(found), {}, NAMES[found], None, 0)
    source = "".join(line.source for line in example.examples)
    exec(SET_UP, example.globs)
    for line in EXTRAS.splitlines():
        variable = line.partition(" = ")[0]
        if re.search(rf"\b{variable}\.", source) and f"{variable} = " not in source:
            exec(line, example.globs)
    with warnings.catch_warnings():
        outcome = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(example)
    assert (outcome.failed, outcome.attempted > 0) == (0, True)
