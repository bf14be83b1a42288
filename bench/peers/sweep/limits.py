"""The sweep's worst losses, each beside the part of its work that seqkern cannot leave out."""

import copy
import os
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

import seqkern as sk

from ...timing import Call, Table, fastest, race
from ...workloads import cell_weights, layer_of, normal
from .. import indexing, pooling
from ..recurrent import packed, torch_layer, training_step
from ..training import through_module
from .moving import FOLDER, file_contenders
from .trees import class_contenders

# A case, seqkern's call and then the peers', what the limit is, and a call that does only that.
Loss = tuple[str, list[Call], str, Call]


def files() -> Iterator[Loss]:
    path, large = Path(FOLDER.name, "limit"), normal((10**6,))

    def write(arrays: list[np.ndarray]) -> None:
        with path.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for number, array in enumerate(arrays):
                    archive.writestr(f"{number}.npy", array.data)
            file.flush()
            os.fsync(file.fileno())

    def read() -> object:
        with zipfile.ZipFile(path) as archive:
            return list(map(archive.read, archive.infolist()))

    for case, arrays in ("one array of 4 MB", [large]), ("200 of 1 kB", [large[:256]] * 200):
        calls = file_contenders({f"layer{i}.weight": array for i, array in enumerate(arrays)})
        yield f"save, {case}", calls["save"], "zipfile writing the bytes", partial(write, arrays)
        if len(arrays) == 1:
            yield f"load, {case}", calls["load"], "zlib's checksum", partial(zlib.crc32, large)
        else:
            yield f"load, {case}", calls["load"], "zipfile reading the bytes", read


def trees() -> Iterator[Loss]:
    rng, classes = np.random.default_rng(0), 10**6
    tree = sk.CodeTree.huffman(rng.zipf(1.3, classes) % 10**6 + 1)
    calls = class_contenders(rng, normal((1, 1)), tree, 1)
    logits, order = normal((classes,)), rng.permutation(classes)

    def one_pass() -> object:
        return torch.nn.functional.softplus(torch.from_numpy(logits.take(order)))

    def three_passes() -> object:
        """One down the tree, and on the way up one for each child."""
        return one_pass(), one_pass(), one_pass()

    case, limit = "one sample of width 1, 10⁶ classes", "a softplus and a permutation"
    yield f"log_probs, {case}", calls["log_probs"], limit, one_pass
    yield "and its gradient", calls["log_probs_grad"], "three of those", three_passes


def scalars() -> Iterator[Loss]:
    rng = np.random.default_rng(0)
    index = rng.integers(0, 4, 1436)
    calls = indexing.contenders(normal((197, 4)), index, 1)["gather_grad"]
    bins, terms = np.tile(index, 197), normal((197 * len(index),), np.float64)
    limit = "np.bincount of as many terms"
    yield "gather_grad into 4 columns", calls, limit, partial(np.bincount, bins, terms)

    rows, offsets = normal((27_000, 1)), np.arange(27_001)
    pools, vectors = pooling.pool_contenders(rows, offsets), torch.from_numpy(normal((27_000, 16)))
    calls, limit = pools["sequence_softmax"], "two exponentials of a vector for each"
    yield "sequence_softmax of single numbers", calls, limit, lambda: vectors.exp().exp_()
    calls, limit = pools["sequence_pool, max"], "the maximum of a vector for each"
    yield "pooling of single numbers", calls, limit, partial(vectors.amax, 1)


def layers() -> Iterator[Loss]:
    weights = cell_weights("LSTM", 703, 977, np.float64)
    module, x, offsets = torch_layer(weights), normal((4, 703), np.float64), np.arange(5)

    def copies(count: int) -> object:
        return [each.copy() for each in weights * count]

    making = [partial(layer_of, weights), partial(copy.deepcopy, module)]
    yield "making a wide LSTM", making, "two copies of the weights", partial(copies, 2)
    training = [training_step(weights, x, offsets), through_module(module, [packed(x, offsets)])]
    yield "training it on 4 rows", training, "four copies of the weights", partial(copies, 4)


def limits(_: int) -> Table:
    table = Table("The worst losses, and their limits")
    for family in files, trees, scalars, layers:
        for case, (ours, *peers), limit, alone in family():
            seconds = race({"seqkern": ours, "peer": fastest(peers), "alone": alone}, settle=0)
            share = seconds.pop("alone") / seconds["seqkern"]
            table.add(case, seconds, limit=limit, **{"its share of our time": f"{share:.0%}"})
    return table
