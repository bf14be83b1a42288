"""Pooling, the CRF and the optimisers beside NumPy, SciPy, PyTorch and pytorch-crf."""

import numpy as np

from ...workloads import normal
from .. import crf, optim, pooling
from .draws import Draw, Rng, draw_array, draw_dtype, draw_indices, draw_offsets, spread


def pools(rng: Rng, _: int) -> Draw:
    width = spread(rng, 1024)
    batch, offsets = draw_offsets(rng, 2e6 / width, 10**5)
    form, x = draw_array(rng, (offsets[-1], width), draw_dtype(rng))
    return f"{batch} of {width}, {form}", pooling.pool_contenders(x, offsets)


def bags(rng: Rng, _: int) -> Draw:
    width = spread(rng, 1024)
    batch, offsets = draw_offsets(rng, min(10**5, 2e6 / width), 10**4)
    form, table = draw_array(rng, (spread(rng, 4e6 / width), width), draw_dtype(rng))
    index = draw_indices(rng, len(table), offsets[-1])
    case = f"{batch}, {index.dtype} into {table.shape}, {form}"
    return case, pooling.bag_contenders(table, index, offsets)


def chains(rng: Rng, _: int) -> Draw:
    tags, scale = 1 + spread(rng, 300), rng.choice([1, 1, 30, 1000])
    # pytorch-crf keeps tags ** 2 numbers for every padded row.
    batch, offsets = draw_offsets(rng, min(2000, 2e6 / tags**2), 50)
    form, emissions = draw_array(rng, (offsets[-1], tags), draw_dtype(rng))
    emissions *= scale
    return f"{batch}, {tags} tags, scores x {scale}, {form}", crf.contenders(emissions, offsets)


def optimizers(rng: Rng, _: int) -> Draw:
    width, dtype, arrays = spread(rng, 1024), draw_dtype(rng), spread(rng, 50)
    size = spread(rng, 4e6 / width / arrays)
    rows = draw_indices(rng, size, spread(rng, min(10**5, 2e6 / width))).astype(np.int64)
    calls = {}
    for name in optim.OPTIONS:
        calls[name] = optim.dense_contenders(name, [(size, width)] * arrays, dtype)
        calls[f"{name}, sparse"] = optim.sparse_contenders(name, normal((size, width), dtype), rows)
    return f"{arrays} of {size, width}, or {len(rows)} rows of one, {dtype}", calls
