"""Write docs/reference.md from the docstrings."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

MODULES = [
    "seqkern",
    "seqkern.hsoftmax",
    "seqkern.crf",
    "seqkern.optim",
    "seqkern.bitcode",
    "seqkern.convert",
    "seqkern.torch",
    "seqkern.onnx",
]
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
    return str(getattr(thing, "__module__", "")).startswith("seqkern")


def public_names(module: ModuleType) -> dict[str, Any]:
    """The functions and classes in ``__all__``, or else the module's own public functions."""
    functions = [
        name
        for name, thing in vars(module).items()
        if inspect.isfunction(thing) and thing.__module__ == module.__name__ and name[0] != "_"
    ]
    things = {name: getattr(module, name) for name in getattr(module, "__all__", functions)}
    return {name: thing for name, thing in things.items() if callable(thing)}


def methods(cls: type) -> dict[str, Any]:
    return {
        name: method
        for name, method in inspect.getmembers(cls, inspect.isroutine)
        if is_ours(method) and (name[0] != "_" or name == "__call__") and name != "extra_repr"
    }


def members(cls: type, seen: dict[Any, str]) -> Iterator[str]:
    for name, method in methods(cls).items():
        text = f"As `{seen[method]}`." if method in seen else docstring(method)
        seen.setdefault(method, f"{cls.__name__}.{name}")
        yield f"#### `{cls.__name__}.{name}{signature(method)}`\n\n{text}"
    properties = [
        f"- `{name}`: {docstring(member)}"
        for name, member in inspect.getmembers(cls)
        if isinstance(member, property) and is_ours(member.fget) and name[0] != "_"
    ]
    if properties:
        yield f"#### Properties of `{cls.__name__}`\n\n" + "\n".join(properties)


def entries(module: ModuleType) -> Iterator[str]:
    seen: dict[Any, str] = {}
    yield f"## `{module.__name__}`\n\n{docstring(module)}"
    for name, thing in public_names(module).items():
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
