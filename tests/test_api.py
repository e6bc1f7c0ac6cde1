"""The reference pages list the public names, as they are now."""

import importlib
import inspect
import pkgutil
import runpy
from pathlib import Path

import pytest

import tercet

DOCS = Path(__file__).parent.parent / "docs"


def operators():
    functions = (getattr(tercet, name) for name in tercet.__all__)
    return [f for f in functions if inspect.isfunction(f) and "backend" in parameters(f)]


def parameters(function):
    return inspect.signature(function).parameters


def test_the_pages_are_up_to_date():
    pytest.importorskip("griffe")
    pages = runpy.run_path(DOCS / "api" / "generate.py")["pages"]()
    stored = {path: path.read_text() for path in (DOCS / "api").glob("*.md")}
    assert stored == pages, "run `python docs/api/generate.py`"
    index = (DOCS / "api.md").read_text()
    assert [path.name for path in pages if f"(api/{path.name})" not in index] == []


@pytest.mark.parametrize("module", ["tercet", "tercet.nn", "tercet.parallel", "tercet.reference"])
def test_a_package_offers_only_the_names_that_it_lists(module):
    package = importlib.import_module(module)
    offered = {
        name
        for name, value in vars(package).items()
        if not name.startswith("_") and not inspect.ismodule(value)
    }
    assert offered
    assert offered <= set(package.__all__) <= set(vars(package))


@pytest.mark.parametrize("name", ["nn", "parallel", "compat.hyper_parallel"])
def test_a_package_of_layers_or_entry_points_has_only_private_modules(name):
    modules = pkgutil.iter_modules(importlib.import_module(f"tercet.{name}").__path__)
    assert {module.name[0] for module in modules} == {"_"}


@pytest.mark.parametrize("operator", operators(), ids=lambda f: f.__name__)
def test_an_operator_keeps_the_conventions(operator):
    *_, last = parameters(operator).values()
    assert (last.name, last.kind, last.default) == ("backend", last.KEYWORD_ONLY, None)
    assert operator.__doc__
    name = operator.__name__.removesuffix("_backward")
    assert f"`{name}`" in (DOCS / "support.md").read_text()
    assert hasattr(tercet.reference, name)
