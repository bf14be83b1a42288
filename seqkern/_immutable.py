"""The base of all models: objects that are wholly given by their constructor's arguments."""

from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import Any, Self, TypeAlias

from numpy.typing import ArrayLike

from seqkern._types import Array

# An argument of with_weights(), where `...` keeps the present array.
Replacement: TypeAlias = ArrayLike | EllipsisType | None


def option(name: str) -> Any:
    """Make a read-only property for an entry of ``self._options``."""
    return property(lambda self: self._options[name], doc=f"The constructor's `{name}`.")


def views(arrays: Iterable[Array | None]) -> list[Any]:
    """Make views for users, so that setting a shape or dtype cannot change the model's arrays."""
    return [None if array is None else array.view() for array in arrays]


class Immutable:
    __slots__ = ("__weakref__",)

    def __getstate__(self) -> dict[str, Any]:
        """Return the constructor's arguments, and no prepared weights, which depend on the CPU."""
        raise NotImplementedError

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        type(self).__init__(self, **arguments)

    def _changed(self, **changes: object) -> Self:
        """Make a model with some constructor arguments replaced. `...` keeps the present one."""
        given = {name: value for name, value in changes.items() if value is not ...}
        return type(self)(**self.__getstate__() | given)

    def _describe(self, sizes: Mapping[str, object], options: Mapping[str, object]) -> str:
        """Write a repr with the sizes, and the options that differ from their defaults."""
        defaults = type(self).__init__.__kwdefaults__ or {}
        shown = [f"{name}={value}" for name, value in sizes.items()]
        shown += [f"{k}={v!r}" for k, v in options.items() if v != defaults.get(k, ...)]
        return f"{type(self).__name__}({', '.join(shown)})"
