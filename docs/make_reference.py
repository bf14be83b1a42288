"""Write docs/reference.md from the docstrings."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

MODULES = ["seqkern", "seqkern.hsoftmax", "seqkern.bitcode", "seqkern.convert", "seqkern.torch"]
PAGE = Path(__file__).with_name("reference.md")


def docstring(thing: Any) -> str:
    """The prose as Markdown, and the NumPy-style sections as they are."""
    text = re.sub(r"\n*Examples\n-+\n", "\n\n", inspect.getdoc(thing) or "")
    start = re.search(r"^(\w+\n-+$|>>> )", text, re.MULTILINE)
    prose, sections = (text[: start.start()], text[start.start() :]) if start else (text, "")
    prose = prose.strip().replace("``", "`").replace("::\n", ":\n")
    return f"{prose}\n\n```text\n{sections}\n```" if sections else prose


def signature(thing: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name not in ("self", "_", "__")
    ]
    return str(inspect.Signature(parameters)) if parameters or not inspect.isclass(thing) else ""


def is_ours(thing: Any) -> bool:
    return getattr(thing, "__module__", "").startswith("seqkern")


def members(cls: type, seen: set[Any]) -> Iterator[str]:
    properties = []
    for name, member in inspect.getmembers(cls):
        if name.startswith("_") and name != "__call__":
            continue
        if isinstance(member, property) and is_ours(member.fget):
            properties.append(f"- `{name}`: {docstring(member)}")
        elif inspect.isroutine(member) and is_ours(member) and member.__doc__:
            text = "As above." if member in seen else docstring(member)
            seen.add(member)
            yield f"#### `{cls.__name__}.{name}{signature(member)}`\n\n{text}"
    if properties:
        yield f"#### Properties of `{cls.__name__}`\n\n" + "\n".join(properties)


def entries(module: ModuleType) -> Iterator[str]:
    functions = [
        name
        for name, thing in vars(module).items()
        if inspect.isfunction(thing) and thing.__module__ == module.__name__
    ]
    seen: set[Any] = set()
    yield f"## `{module.__name__}`\n\n{docstring(module)}"
    for name in getattr(module, "__all__", functions):
        thing = getattr(module, name)
        if callable(thing):
            yield f"### `{name}{signature(thing)}`\n\n{docstring(thing)}"
        if inspect.isclass(thing):
            yield from members(thing, seen)


def reference() -> str:
    title = (
        "# Reference\n\n`python docs/make_reference.py` writes this page from the docstrings. "
        "Examples assume\n`import numpy as np` and `import seqkern as sk`."
    )
    parts = [entry for name in MODULES for entry in entries(importlib.import_module(name))]
    return "\n\n".join([title, *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
