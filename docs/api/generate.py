"""Writes a reference page for each public module, from its ``__all__`` and its docstrings.

The source is read, not imported, so the optional frameworks need not be installed.
"""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

FOLDER = Path(__file__).parent
PACKAGES = "tercet", "tercet.nn", "tercet.parallel", "tercet.reference"
FAMILIES = "tercet.compat", "tercet.integrations"  # each of their modules is public

_WIDTH = 100
_Kind = griffe.ParameterKind
_STARS = {_Kind.var_positional: "*", _Kind.var_keyword: "**"}


def pages() -> dict[Path, str]:
    """The text that each page should have."""
    package = griffe.load("tercet", search_paths=[FOLDER.parents[1] / "python"])
    modules = [package.modules_collection[name] for name in PACKAGES]
    for family in FAMILIES:
        members = package.modules_collection[family].modules
        modules += [members[name] for name in sorted(members) if not name.startswith("_")]
    return {FOLDER / f"{module.path}.md": _page(module) for module in modules}


def _page(module: griffe.Module) -> str:
    parts = [f"# `{module.path}`", "<!-- Written by generate.py. -->", _prose(module)]
    for name in sorted(map(str, module.exports or ()), key=str.lower):
        if not (member := _definition(module, name)).is_module:
            parts += _entry(name, member, "##")
    return "\n\n".join(filter(None, parts)) + "\n"


def _definition(module: griffe.Module, name: str) -> griffe.Object:
    """What a name stands for. A function hides the submodule that has its name."""
    if name not in module.imports:
        return module.members[name]
    home, _, original = module.imports[name].rpartition(".")
    if home == module.path:
        return module.members[name]
    return _definition(module.modules_collection[home], original)


def _entry(name: str, member: griffe.Object, level: str) -> Iterator[str]:
    yield f"{level} `{name}`"
    if isinstance(member, griffe.Function):
        yield _signature(name, member.parameters)
    elif isinstance(member, griffe.Class):
        yield _signature(name, member.parameters or _fields(member))
    yield _prose(member)
    if isinstance(member, griffe.Class):
        for inner in member.members.values():
            if not inner.name.startswith("_") and inner.docstring and not inner.is_alias:
                yield from _entry(f"{name}.{inner.name}", inner, level + "#")


def _fields(record: griffe.Class) -> list[griffe.Parameter]:
    """Those of a named tuple."""
    if "NamedTuple" not in map(str, record.bases):
        return []
    fields = (field for field in record.attributes.values() if "property" not in field.labels)
    return [griffe.Parameter(field.name, default=field.value) for field in fields]


def _signature(name: str, parameters: griffe.Parameters | list[griffe.Parameter]) -> str:
    words: list[str] = []
    for parameter in parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is _Kind.keyword_only and not any(w.startswith("*") for w in words):
            words.append("*")
        stars = _STARS.get(parameter.kind, "")
        default = "" if stars or parameter.default is None else f"={parameter.default}"
        words.append(stars + parameter.name + default)
    call = textwrap.fill(f"{name}({', '.join(words)})", _WIDTH, subsequent_indent="    ")
    return f"```text\n{call}\n```" if words or not name[0].isupper() else ""


def _prose(member: griffe.Object) -> str:
    """A docstring as Markdown."""
    text = member.docstring.value if member.docstring else ""
    text = re.sub(r":\w+:`~?", "`", text).replace("``", "`").replace("::\n", ":\n")
    return re.sub(
        r"^(Args|Returns|Raises|Attributes):\n((?: {4}.*\n?)+)", _section, text, flags=re.M
    )


def _section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2])
    if title == "Returns":
        return f"Returns {body[0].lower()}{body[1:]}"
    items = re.sub(r"^([*\w][*\w, ]*):", r"- `\1`:", body, flags=re.M).replace("\n    ", "\n  ")
    return items if title == "Args" else f"{title}:\n\n{items}"


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
