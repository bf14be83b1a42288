"""Write docs/reference.md from the docstrings."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import seqkern

# Names are in seqkern. A module stands for all its public names.
SUBJECTS = {
    "Ragged batches": "concat split offsets_from_lengths pad unpad to_time_major from_time_major "
    "from_arrow sequence_reverse",
    "Recurrent layers": "GRU GRUStack EmbeddedGRU LSTM LSTMStack EmbeddedLSTM",
    "Dense layers and pooling": "Dense sequence_pool sequence_pool_grad sequence_softmax "
    "sequence_softmax_grad",
    "Conditional random fields": "crf",
    "Hierarchical softmax": "CodeTree Paths hsoftmax",
    "Gathers": "gather gather_grad gather_nd gather_nd_grad scatter_add SparseRows",
    "Optimisers": "optim",
    "Files": "save load",
    "Converters": "convert",
    "PyTorch": "torch",
    "ONNX Runtime": "onnx",
    "Paddle operators": "search_grnn gru_unit dynamic_gru bitcode",
    "Result types": "Ragged TimeMajor GRUOutput GRUWeights GRUGradients StackGradients LSTMOutput "
    "LSTMState LSTMWeights LSTMGradients LSTMStackGradients DenseWeights DenseGradients "
    "PoolGradients GRUUnitOutput ResultAndBackward LossAndBackward",
    "Threads": "set_num_threads get_num_threads info",
}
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


def entries(name: str, thing: Any, seen: dict[Any, str]) -> Iterator[str]:
    if inspect.ismodule(thing):
        yield docstring(thing)
        for inner, member in public_names(thing).items():
            yield from entries(f"{name}.{inner}", member, seen)
        return
    yield f"### `{name}{signature(thing)}`\n\n{docstring(thing)}"
    if inspect.isclass(thing):
        yield from members(thing, seen)


def reference() -> str:
    links = [f"[{title}](#{title.lower().replace(' ', '-')})" for title in SUBJECTS]
    parts = [
        "# Reference",
        "`python docs/make_reference.py` writes this page from the docstrings. Names are in "
        "`seqkern`, and\nexamples assume `import numpy as np` and `import seqkern as sk`.",
        "\n".join(f"- {link}" for link in links),
    ]
    seen: dict[Any, str] = {}
    for title, names in SUBJECTS.items():
        parts.append(f"## {title}")
        for name in names.split():
            thing = getattr(seqkern, name, None) or importlib.import_module(f"seqkern.{name}")
            parts += entries(name, thing, seen)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
