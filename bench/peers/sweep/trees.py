"""The tree functions beside NumPy and PyTorch, which get padded tables of paths for free."""

from functools import partial

import numpy as np
import scipy.sparse
import torch
from scipy.cluster.hierarchy import is_valid_linkage

import seqkern as sk
import seqkern.torch
from seqkern import bitcode, hsoftmax

from ...timing import Call
from ...workloads import normal
from ..trees import heapq_huffman, torch_loss, two_means_links
from .draws import Draw, Rng, draw_array, draw_dtype, draw_indices, spread


def draw_counts(rng: Rng, classes: int) -> np.ndarray:
    return rng.zipf(1.3, classes) % 10**6 + 1


def building(rng: Rng, _: int) -> Draw:
    counts = draw_counts(rng, 1 + spread(rng, 10**5))
    tree, labels = sk.CodeTree.huffman(counts), draw_indices(rng, len(counts), spread(rng, 10**5))
    every = tree.paths(np.arange(len(counts)))
    nodes, bits = every.path_table, every.path_code
    calls = {
        "CodeTree.huffman": [
            partial(sk.CodeTree.huffman, counts),
            partial(heapq_huffman, counts.tolist()),
        ],
        "CodeTree.paths": [
            partial(tree.paths, labels),
            lambda: (nodes.take(labels, 0), bits.take(labels, 0)),
        ],
    }
    return f"{len(counts)} classes, {len(labels)} labels", calls


def from_tables(rng: Rng, _: int) -> Draw:
    """SciPy's check that links form a tree, and a dict filled path by path, are the peers."""
    classes, width = 1 + spread(rng, 10**4), spread(rng, 256)
    counts, (form, vectors) = (
        draw_counts(rng, classes),
        draw_array(rng, (classes, width), "float32"),
    )
    tree = sk.CodeTree.huffman(counts)
    links, every = tree.links, tree.paths(np.arange(classes))
    nodes, bits = every.path_table, every.path_code
    linkage = np.c_[np.where(links < 0, ~links, links + classes), np.ones(links.shape)]

    def link_by_dict() -> dict[tuple[int, int], int]:
        children: dict[tuple[int, int], int] = {}
        for label, path in enumerate(zip(nodes.tolist(), bits.tolist(), strict=True)):
            below = ~label
            for node, bit in zip(*path, strict=True):
                if node >= 0:
                    assert children.setdefault((node, bit), below) == below
                    below = node
        return children

    calls = {
        "CodeTree.cluster": [
            partial(sk.CodeTree.cluster, vectors, counts),
            partial(two_means_links, vectors, counts),
        ],
        "CodeTree.from_links": [
            partial(sk.CodeTree.from_links, links),
            partial(is_valid_linkage, linkage, throw=True),
        ],
        "CodeTree.from_paths": [partial(sk.CodeTree.from_paths, nodes, bits), link_by_dict],
    }
    return f"{classes} classes, width {width}, {form}", calls


def along_paths(rng: Rng, _: int) -> Draw:
    width, dtype = spread(rng, 1024), draw_dtype(rng)
    classes, samples = 1 + spread(rng, 4e6 / width), spread(rng, min(10**5, 1e6 / (width + 20)))
    tree, labels = sk.CodeTree.huffman(draw_counts(rng, classes)), rng.integers(0, classes, samples)
    (form, x), paths = draw_array(rng, (samples, width), dtype), tree.paths(labels)
    weight, bias = normal((classes - 1, width), dtype), normal((classes - 1,), dtype)
    used, nodes, bits = paths.path_table >= 0, paths.path_table.clip(0), paths.path_code == 1
    tmat = normal(used.shape, dtype)
    # Targets that are updated in place are nobody's input.
    t, vec, w, rows = (np.zeros(each.shape, dtype) for each in (tmat, bias, weight, x))
    flat_nodes, starts = nodes[used], sk.offsets_from_lengths(paths.lengths)
    module = seqkern.torch.HierarchicalSoftmax(width, tree, sparse=True).to(getattr(torch, dtype))
    tx, tlabels = torch.tensor(x, requires_grad=True), torch.tensor(labels)

    def logits() -> np.ndarray:
        return (weight.take(nodes, 0) @ x[:, :, None])[:, :, 0]

    def by_node() -> scipy.sparse.csr_array:
        return scipy.sparse.csr_array((tmat[used], flat_nodes, starts), (samples, classes - 1))

    def loss() -> np.ndarray:
        z = logits() + bias.take(nodes)
        return np.logaddexp(0, np.where(bits, -z, z)).sum(1, where=used)

    training = torch_loss(x, paths, weight, bias, backward=True)
    calls = {
        "add": [
            partial(bitcode.add, t, paths, bias),
            lambda: np.add(t, bias.take(nodes), out=t, where=used),
        ],
        "add_grad": [
            partial(bitcode.add_grad, vec, paths, tmat),
            lambda: np.add.at(vec, flat_nodes, tmat[used]),
        ],
        "sub": [partial(bitcode.sub, t, paths), partial(np.subtract, t, bits, out=t)],
        "sum": [partial(bitcode.sum, tmat, paths), lambda: np.where(bits, tmat, 0).sum(1)],
        "mul": [
            partial(bitcode.mul, t, paths, weight, x),
            lambda: np.add(t, logits(), out=t, where=used),
        ],
        "mul_grad_weight": [
            partial(bitcode.mul_grad_weight, w, paths, tmat, x),
            lambda: np.add(w, by_node().T @ x, out=w),
        ],
        "mul_grad_error": [
            partial(bitcode.mul_grad_error, rows, paths, tmat, weight),
            lambda: np.add(rows, by_node() @ weight, out=rows),
        ],
        "loss": [
            partial(hsoftmax.loss, x, paths, weight, bias),
            loss,
            torch_loss(x, paths, weight, bias, backward=False),
        ],
        "hsoftmax.vjp": [
            lambda: hsoftmax.vjp(x, paths, weight, bias).backward(sparse=True),
            training,
        ],
        "torch.HierarchicalSoftmax": [
            lambda: torch.autograd.grad(module(tx, tlabels).sum(), [tx, *module.parameters()]),
            training,
        ],
    }
    return f"{classes} classes, {samples} x {width}, {form}", calls


def over_classes(rng: Rng, _: int) -> Draw:
    width, dtype = spread(rng, 1024), draw_dtype(rng)
    classes = 1 + spread(rng, 4e6 / width)
    samples = spread(rng, min(10**5, 2e8 / classes / (width + 100)))
    tree, k = sk.CodeTree.huffman(draw_counts(rng, classes)), spread(rng, min(classes, 100))
    form, x = draw_array(rng, (samples, width), dtype)
    case = f"{classes} classes, {samples} x {width}, k = {k}, {form}"
    return case, class_contenders(rng, x, tree, k)


def class_contenders(rng: Rng, x: np.ndarray, tree: sk.CodeTree, k: int) -> dict[str, list[Call]]:
    """No peer has these calls for a tree, so a dense softmax of the same size stands in."""
    (samples, width), classes, dtype = x.shape, tree.num_classes, x.dtype
    weight = normal((classes, width), dtype)
    tx, tw = torch.from_numpy(x), torch.from_numpy(weight)
    grad, seen = normal((samples, classes), dtype), spread(rng, min(classes, 1000))
    histories = rng.integers(0, classes, (samples, seen))
    exclude = histories.ravel(), np.arange(samples + 1) * seen

    def dense_gradients() -> object:
        leaves = tx.detach().requires_grad_(), tw.detach().requires_grad_()
        scores = (leaves[0] @ leaves[1].T).log_softmax(1)
        return torch.autograd.grad(scores, leaves, torch.from_numpy(grad))

    def dense_unseen() -> object:
        return (tx @ tw.T).log_softmax(1).scatter_(1, torch.from_numpy(histories), -np.inf).topk(k)

    return {
        "log_probs_grad": [
            lambda: (
                hsoftmax.log_probs(x, tree, weight),
                hsoftmax.log_probs_grad(grad, x, tree, weight),
            ),
            dense_gradients,
        ],
        "topk(exclude=)": [
            partial(hsoftmax.topk, x, tree, weight, k=k, exclude=exclude),
            dense_unseen,
        ],
        "log_probs": [
            partial(hsoftmax.log_probs, x, tree, weight),
            lambda: (tx @ tw.T).log_softmax(1),
        ],
        "topk": [
            partial(hsoftmax.topk, x, tree, weight, k=k),
            lambda: (tx @ tw.T).log_softmax(1).topk(k),
        ],
        "sample": [
            partial(hsoftmax.sample, x, tree, weight, rng=rng),
            lambda: (tx @ tw.T).softmax(1).multinomial(1),
        ],
    }
