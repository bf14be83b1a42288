"""asv suites for code trees, the bit-code kernels and the hierarchical softmax."""

import numpy as np

import seqkern as sk
from seqkern import bitcode, hsoftmax

from .workloads import TREE_SIZES, normal, trained_tree, tree_problem


class Loss:
    params = (TREE_SIZES[:2], [1, 2])
    param_names = ("size", "threads")

    def setup(self, size: tuple[int, int, int], threads: int) -> None:
        sk.set_num_threads(threads)
        self.x, self.labels, self.weight, self.bias = tree_problem(*size)
        self.tree = sk.CodeTree.balanced(size[0])
        self.paths = self.tree.paths(self.labels)
        self.tmat = np.zeros((len(self.x), self.paths.width), np.float32)

    def time_paths(self, *_: object) -> None:
        self.tree.paths(self.labels)

    def time_loss(self, *_: object) -> None:
        hsoftmax.loss(self.x, self.paths, self.weight, self.bias)

    def time_sparse_gradients(self, *_: object) -> None:
        hsoftmax.vjp(self.x, self.paths, self.weight, self.bias).backward(sparse=True)

    peakmem_sparse_gradients = time_sparse_gradients

    def time_bitcode_mul(self, *_: object) -> None:
        bitcode.mul(self.tmat, self.paths, self.weight, self.x)

    def time_bitcode_mul_grad_weight(self, *_: object) -> None:
        bitcode.mul_grad_weight(self.weight, self.paths, self.tmat, self.x)

    def time_bitcode_mul_grad_error(self, *_: object) -> None:
        bitcode.mul_grad_error(self.x, self.paths, self.tmat, self.weight)


class Prediction:
    def setup_cache(self) -> tuple[np.ndarray, sk.CodeTree, np.ndarray]:
        return trained_tree(10**5, 128)

    def time_topk(self, model: tuple) -> None:
        hsoftmax.topk(*model, k=10)

    def time_topk_with_exclude(self, model: tuple) -> None:
        seen = np.arange(len(model[0]) * 200)
        hsoftmax.topk(*model, k=20, exclude=(seen, np.arange(0, len(seen) + 1, 200)))

    def time_log_probs_grad(self, model: tuple) -> None:
        hsoftmax.log_probs_grad(np.ones((32, 10**5), np.float32), model[0][:32], *model[1:])

    def time_log_probs(self, model: tuple) -> None:
        hsoftmax.log_probs(*model)

    def time_sample(self, model: tuple) -> None:
        hsoftmax.sample(*model, rng=0)


class Huffman:
    def setup(self) -> None:
        self.counts = np.random.default_rng(0).zipf(1.5, 10**6)

    def time_build(self) -> None:
        sk.CodeTree.huffman(self.counts)


class Clustering:
    def setup(self) -> None:
        self.vectors, self.counts = normal((10**5, 64)), np.random.default_rng(0).zipf(1.5, 10**5)

    def time_build(self) -> None:
        sk.CodeTree.cluster(self.vectors, self.counts)

    peakmem_build = time_build
