"""The hierarchical softmax beside Paddle, PyTorch, fastText and NumPy."""

import heapq
import tempfile
import timeit
from functools import partial
from itertools import repeat
from pathlib import Path

import fasttext
import numpy as np
import torch

import seqkern as sk
from seqkern import hsoftmax

from ..timing import Call, Table, race
from ..workloads import TREE_SIZES, normal, trained_tree, tree_problem, zipf_indices


def torch_loss(
    x: np.ndarray, paths: sk.Paths, weight: np.ndarray, bias: np.ndarray, backward: bool
) -> Call:
    """PyTorch gets its paths for free."""
    nodes, used = torch.tensor(paths.path_table).clamp(min=0), torch.tensor(paths.path_table >= 0)
    tx, tw, tb = (torch.tensor(a, requires_grad=backward) for a in (x, weight, bias.reshape(-1, 1)))
    signs = torch.tensor(2 * paths.path_code - 1, dtype=tx.dtype)
    lookup = partial(torch.nn.functional.embedding, nodes, sparse=True)

    def call() -> object:
        logits = torch.baddbmm(lookup(tb), lookup(tw), tx[:, :, None])[:, :, 0]
        loss = -(torch.nn.functional.logsigmoid(signs * logits) * used).sum(1)
        return torch.autograd.grad(loss.sum(), [tx, tw, tb]) if backward else loss

    return call


def loss_calls(classes: int, columns: int, samples: int, backward: bool) -> dict[str, Call]:
    x, labels, weight, bias = tree_problem(classes, columns, samples)
    tree = sk.CodeTree.balanced(classes)

    def ours() -> object:
        paths = tree.paths(labels)
        if backward:
            return hsoftmax.vjp(x, paths, weight, bias).backward(sparse=True)
        return hsoftmax.loss(x, paths, weight, bias)

    import paddle  # only this table needs it

    px, pw, pb = (paddle.to_tensor(a, stop_gradient=not backward) for a in (x, weight, bias))
    plabels = paddle.to_tensor(labels[:, None])

    def with_paddle() -> object:
        loss = paddle.nn.functional.hsigmoid_loss(px, plabels, classes, pw, pb)
        return paddle.grad(loss.sum(), [px, pw, pb]) if backward else loss

    with_torch = torch_loss(x, tree.paths(labels), weight, bias, backward)
    if not backward:
        np.testing.assert_allclose(ours(), with_torch(), rtol=1e-4)
    return {"seqkern": ours, "Paddle": with_paddle, "PyTorch": with_torch}


def losses(threads: int) -> Table:
    import paddle

    paddle.base.core.set_num_threads(threads)
    table = Table("Tree loss (classes, columns, samples)")
    for backward in (False, True):
        for size in TREE_SIZES:
            case = "{:,}, {}, {:,}".format(*size) + ", with gradients" * backward
            table.add(case, race(loss_calls(*size, backward), rounds=3))
    return table


def trained_fasttext(classes: int) -> tuple[object, list[str]]:
    """A model of texts in which half the words hint at the label, and 1,000 more such texts."""
    rng, labels = np.random.default_rng(0), zipf_indices(classes, 201_000)
    hints = 4 * labels[:, None] + rng.integers(0, 4, (len(labels), 3))
    words = np.hstack([hints, rng.integers(0, 4 * classes, hints.shape)])
    texts = [" ".join(f"w{word}" for word in row) for row in words.tolist()]
    lines = (
        f"__label__{label} {text}\n"
        for label, text in zip(labels[1000:], texts[1000:], strict=True)
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.txt").write_text("".join(lines))
        options = {"loss": "hs", "dim": 128, "lr": 0.5, "thread": 1, "verbose": 0}
        return fasttext.train_supervised(f"{folder}/train.txt", **options), texts[:1000]


def add_fasttext_rows(table: Table) -> None:
    model, texts = trained_fasttext(5000)
    names, counts = model.get_labels(include_freq=True)
    tree, weight = sk.CodeTree.huffman(counts), model.get_output_matrix()
    names = np.array(names, object)
    embedding, ids = model.get_input_matrix(), {word: i for i, word in enumerate(model.words)}

    def predict(k: int) -> list[list[str]]:
        words = " </s> ".join([*texts, ""]).split()
        tokens = np.fromiter(map(ids.get, words, repeat(-1)), np.int64, len(words))
        tokens = tokens[tokens >= 0]
        ends = tokens == ids["</s>"]
        owners = np.cumsum(ends) - ends
        x = sk.gather_grad(sk.gather(embedding, tokens), owners, (len(texts), weight.shape[1]))
        x /= np.bincount(owners).astype(np.float32)[:, None]
        return names[hsoftmax.topk(x, tree, weight, k=k).labels].tolist()

    for k in (1, 10):
        calls = {"seqkern": partial(predict, k), "peer": partial(model.predict, texts, k)}
        same = np.mean([a[0] == b[0] for a, b in zip(predict(k), calls["peer"]()[0], strict=True)])
        assert same > 0.99
        table.add(f"1,000 texts to labels, k = {k}; fastText's predict", race(calls))


def heapq_huffman(counts: list[int]) -> list[tuple[int, int]]:
    heap, children = [(count, ~label) for label, count in enumerate(counts)], []
    heapq.heapify(heap)
    while len(heap) > 1:
        count, vertex = heapq.heappop(heap)
        children.append((vertex, heap[0][1]))
        heapq.heapreplace(heap, (count + heap[0][0], len(children) - 1))
    return children


def two_means_links(vectors: np.ndarray, counts: np.ndarray) -> list[list[int]]:
    """Recursive two-means in NumPy, as a user would write it, with no bound on the depth."""
    links: list[list[int]] = []

    def split(labels: np.ndarray) -> int:
        if len(labels) == 1:
            return ~labels[0]
        weights = (counts[labels] / counts[labels].sum()).astype(vectors.dtype)
        x = vectors[labels] - weights @ vectors[labels]
        side = x @ x[0] > 0
        for _ in range(5):
            side = x @ (weights * side @ x) > 0
        if side.all() or not side.any():
            side = np.arange(len(labels)) % 2 == 0
        links.append([split(labels[~side]), split(labels[side])])
        return len(links) - 1

    split(np.arange(len(vectors)))
    return links


def building(threads: int) -> Table:
    table = Table("Building trees")
    counts = np.random.default_rng(0).permutation(10**6 // np.arange(1, 10**6 + 1))
    calls = {
        "seqkern": partial(sk.CodeTree.huffman, counts),
        "peer": partial(heapq_huffman, counts.tolist()),
    }
    table.add("Huffman tree, 10⁶ counts; heapq", race(calls, 1))
    vectors = normal((10**6, 64))
    calls = {"seqkern": sk.CodeTree.cluster, "peer": two_means_links}
    calls = {name: partial(call, vectors[: 10**4], counts[: 10**4]) for name, call in calls.items()}
    table.add("cluster, 10⁴ x 64; two-means in NumPy", race(calls, 1))
    seconds = timeit.timeit(partial(sk.CodeTree.cluster, vectors, counts), number=1)
    table.rows.append({"case": "cluster, 10⁶ x 64", "seqkern": f"{seconds:.1f} s"})
    return table


def prediction(threads: int) -> Table:
    table = Table("Prediction")
    add_fasttext_rows(table)

    x, tree, weight = trained_tree(10**5, 128)
    tx, tw = torch.tensor(x), torch.tensor(weight)
    for k in (1, 10):
        calls = {
            "seqkern": partial(hsoftmax.topk, x, tree, weight, k=k),
            "peer": lambda k=k: (tx @ tw.T).log_softmax(1).topk(k),
        }
        table.add(f"topk, trained, 10⁵ classes, k = {k}; PyTorch's dense softmax", race(calls, 2))
    histories = np.random.default_rng(0).integers(0, 10**5, (len(x), 200))
    exclude = histories.ravel(), np.arange(len(x) + 1) * 200
    best = partial(hsoftmax.topk, x, tree, weight, k=20)
    calls = {"seqkern": partial(best, exclude=exclude), "peer": best}
    table.add("topk, trained, k = 20, 200 classes excluded; ours with none", race(calls))
    flat, balanced = weight * 1e-4, sk.CodeTree.balanced(10**5)
    calls = {"seqkern": hsoftmax.topk, "peer": hsoftmax.log_probs}
    calls = {name: partial(call, x, balanced, flat) for name, call in calls.items()}
    table.add("topk, near-zero weights, 10⁵ classes; our log_probs", race(calls, 2))

    shuffled = np.random.default_rng(0).permutation(10**6 // np.arange(1, 10**6 + 1))
    for classes, samples in ((10**4, 256), (10**5, 256), (10**5, 1)):
        x, weight = normal((samples, 128)), normal((classes, 128)) / 10
        calls = {
            "seqkern": partial(
                hsoftmax.log_probs, x, sk.CodeTree.huffman(shuffled[:classes]), weight
            ),
            "peer": partial(np.matmul, x, weight.T),
        }
        table.add(f"log_probs, {samples} x {classes:,}; NumPy's product alone", race(calls, 3))
    return table
