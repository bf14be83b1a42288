"""Changes a layer's class to one of seqkern's, which goes beneath any subclass of the user's."""

import abc
import dis
import functools
import gc
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from seqkern.torch._internals import STEPS_OF_FORWARD

_PYTORCH_CLASSES = nn.GRU, nn.LSTM, nn.GRUCell, nn.LSTMCell, nn.Linear


class Replacement(nn.Module):
    """A layer of seqkern's that stands in for one of PyTorch's."""

    def __prepare_scriptable__(self) -> nn.Module:
        """For torch.jit.script: the layer in its former class, on the same parameters and flags."""
        kind = _own_class(type(self))
        if _is_ours(kind):
            kind = next(each for each in _PYTORCH_CLASSES if issubclass(kind, each))
        twin: nn.Module = object.__new__(kind)
        twin.__dict__ = self.__dict__
        return twin


def _own_class(kind: type) -> Any:
    """Get the user's class that _mix() made this one from, or else the class itself."""
    return kind.__bases__[0] if vars(kind).get("_seqkern_mixed") else kind


def _users_classes(layer: nn.Module) -> list[type]:
    """List a layer's classes whose methods come before seqkern's and PyTorch's."""
    order = _own_class(type(layer)).__mro__
    first = next(i for i, each in enumerate(order) if each in _PYTORCH_CLASSES or _is_ours(each))
    return list(order[:first])


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("seqkern.")


@functools.cache
def _mix(theirs: type, ours: type) -> type:
    """Make a class that has the name and methods of `theirs`, whose super() is `ours`."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle could not find this class by its name.
        make, arguments, *rest = super(mixed, self).__reduce_ex__(protocol)  # type: ignore[arg-type]
        call = [theirs if each is mixed else each for each in (make, *arguments)]
        own = {name: value for name, value in vars(self).items() if name.startswith("_seqkern")}
        return (rebuild, (ours, own, *call), *rest)

    members = {"__reduce_ex__": reduce, "_seqkern_mixed": True, "__doc__": theirs.__doc__}
    members |= {"__module__": theirs.__module__, "__qualname__": theirs.__qualname__}
    mixed = types.new_class(theirs.__name__, (theirs, ours), {}, lambda body: body.update(members))
    return mixed


def class_for(layer: nn.Module, ours: Any) -> Any:
    """Get a layer's new class: seqkern's class `ours`, with any methods of the user's subclass."""
    theirs = _own_class(type(layer))
    if not _users_classes(layer):
        return ours
    return theirs if issubclass(theirs, ours) else _mix(theirs, ours)


def own_forward(layer: nn.Module, input: Any, hx: Any, offsets: Any) -> Any:
    """Call seqkern's forward of a GRU or LSTM, and not a subclass's."""
    ours: Any = next(filter(_is_ours, type(layer).__mro__))
    return ours.forward(layer, input, hx, offsets=offsets)


def rebuild(ours: type, attributes: dict[str, Any], make: Any, *arguments: Any) -> nn.Module:
    """Unpickle a layer of a mixed class. Pickles name this function, so it must stay here."""
    layer: nn.Module = make(*arguments)
    layer.__class__ = class_for(layer, ours)
    vars(layer).update(attributes)
    return layer


def _code_in(member: object) -> Iterator[types.CodeType]:
    """Yield the code of a method, and of the functions that it wraps or defines."""
    waiting, seen = [member], set()
    while waiting:
        each = waiting.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, types.CodeType):
            yield each
            waiting += each.co_consts
        elif isinstance(each, types.FunctionType):
            waiting += [each.__code__, *gc.get_referents(*each.__closure__ or ())]


def _words_in(kind: type) -> list[str]:
    """List for each function of a class the names and constants that it uses, as one string."""
    return [
        " ".join(["", *(str(each.argval) for each in dis.get_instructions(code)), ""])
        for member in vars(kind).values()
        for code in _code_in(member)
    ]


def obstacle_in_subclass(layer: nn.Module) -> str | None:
    """Say why seqkern cannot go beneath a layer's subclass, if it cannot."""
    classes, name = _users_classes(layer), type(layer).__name__
    if changed := [step for step in STEPS_OF_FORWARD if any(step in vars(c) for c in classes)]:
        return (
            f"{name} overrides {changed[0]}, which only PyTorch's forward calls; "
            "do that work in its forward"
        )
    if type(type(layer)) not in (type, abc.ABCMeta) or any(
        "__init_subclass__" in vars(kind) and kind.__module__ != "typing"
        for kind in type(layer).__mro__[:-1]
    ):
        return f"{name} runs code for each new subclass; derive it from seqkern.torch's class"
    words = {kind: _words_in(kind) for kind in classes}
    # super(self.__class__, self) and super(type(self), self), as _words_in() gives them.
    spellings = " super self __class__ ", " super type self "
    if any(each in text for texts in words.values() for text in texts for each in spellings):
        return f"{name} passes its own type to super(), which a subclass cannot; write super()"
    helpers = [text for kind in classes if "forward" not in vars(kind) for text in words[kind]]
    for kind in classes:
        if "forward" in vars(kind) and not any(
            " super " in text and " forward " in text for text in words[kind] + helpers
        ):
            return f"{kind.__name__}'s forward never calls super().forward(); make it do so"
    return None
