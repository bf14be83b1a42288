from typing import final

from numpy.typing import ArrayLike

from seqkern._bind.trees import PathLists, TreeTables
from seqkern._types import Array, Int64Array

def bitcode_add(tmat: Array, paths: PathLists, vec: ArrayLike) -> None: ...
def bitcode_add_grad(vec: Array, paths: PathLists, tmat: ArrayLike) -> None: ...
def bitcode_sub(tmat: Array, paths: PathLists) -> None: ...
def bitcode_sum(tmat: ArrayLike, paths: PathLists, scale: float) -> Array: ...
def bitcode_mul(tmat: Array, paths: PathLists, weight: ArrayLike, x: ArrayLike) -> None: ...
def bitcode_mul_grad_error(
    x: Array, paths: PathLists, tmat: ArrayLike, weight: ArrayLike
) -> None: ...
def bitcode_mul_grad_weight(
    weight: Array, listed_rows: ArrayLike | None, paths: PathLists, tmat: ArrayLike, x: ArrayLike
) -> None: ...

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
