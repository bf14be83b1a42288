from typing import final

from numpy.typing import ArrayLike

from seqkern._bind.paths import PathLists
from seqkern._bind.trees import TreeTables
from seqkern._types import Array, Int64Array

@final
class Softmax:
    @property
    def slopes(self) -> Array: ...
    @property
    def unit_grad_x(self) -> Array: ...
    def backward(
        self, grad: ArrayLike | None, sparse: bool
    ) -> tuple[Array, Array, Array | None, Int64Array | None]: ...

def softmax_loss(
    x: ArrayLike, paths: PathLists, weight: ArrayLike, bias: ArrayLike | None, for_backward: bool
) -> tuple[Array, Softmax]: ...
def softmax_restored(
    x: ArrayLike,
    paths: PathLists,
    weight: ArrayLike,
    bias: ArrayLike | None,
    unit_grad_x: ArrayLike,
    slopes: ArrayLike,
) -> Softmax: ...
def softmax_log_probs(
    x: ArrayLike, tree: TreeTables, weight: ArrayLike, bias: ArrayLike | None
) -> Array: ...
def softmax_log_probs_grad(
    grad: ArrayLike, x: ArrayLike, tree: TreeTables, weight: ArrayLike, bias: ArrayLike | None
) -> tuple[Array, Array, Array | None]: ...
def softmax_topk(
    x: ArrayLike,
    tree: TreeTables,
    weight: ArrayLike,
    bias: ArrayLike | None,
    k: int,
    exclude: tuple[ArrayLike, ArrayLike] | None,
) -> tuple[Int64Array, Array]: ...
def softmax_sample(
    x: ArrayLike, tree: TreeTables, weight: ArrayLike, bias: ArrayLike | None, rng: object
) -> Int64Array: ...
def read_labelled_rows(
    x: ArrayLike, labels: ArrayLike, classes: int
) -> tuple[Array, Int64Array]: ...
