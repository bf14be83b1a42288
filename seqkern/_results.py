"""The results that every ``vjp`` gives."""

from typing import Generic, NamedTuple, TypeVar

from seqkern._types import Array

Result = TypeVar("Result")
Backward = TypeVar("Backward")


class ResultAndBackward(NamedTuple, Generic[Result, Backward]):
    """A model's result, and the function that maps its gradient to those of the inputs."""

    result: Result
    backward: Backward


class LossAndBackward(NamedTuple, Generic[Backward]):
    """Each sample's loss, and the function that gives the gradients of the inputs."""

    loss: Array
    backward: Backward
