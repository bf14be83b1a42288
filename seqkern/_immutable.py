"""The base of all models: objects that are wholly given by their constructor's arguments."""

from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import Any, Self, TypeAlias

from numpy.typing import ArrayLike

from seqkern._types import Array

# An argument of with_weights(), where `...` keeps the present array.
Replacement: TypeAlias = ArrayLike | EllipsisType | None


def option(name: str) -> Any:
    """A read-only property for an entry of ``self._options``."""
    return property(lambda self: self._options[name], doc=f"The constructor's `{name}`.")


def views(arrays: Iterable[Array | None]) -> list[Any]:
    """For users, who can then set a shape or dtype without changing the model's own arrays."""
    return [None if array is None else array.view() for array in arrays]


class Immutable:
    __slots__ = ("__weakref__",)

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments. Prepared weights depend on the CPU, so none are stored."""
        raise NotImplementedError

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        type(self).__init__(self, **arguments)

    def _changed(self, **changes: object) -> Self:
        given = {name: value for name, value in changes.items() if value is not ...}
        return type(self)(**self.__getstate__() | given)

    def _describe(self, sizes: Mapping[str, object], options: Mapping[str, object]) -> str:
        """A repr with the sizes, and the options that differ from their defaults."""
        defaults = type(self).__init__.__kwdefaults__ or {}
        shown = [f"{name}={value}" for name, value in sizes.items()]
        shown += [f"{k}={v!r}" for k, v in options.items() if v != defaults.get(k, ...)]
        return f"{type(self).__name__}({', '.join(shown)})"
