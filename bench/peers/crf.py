"""The CRF beside pytorch-crf, and Viterbi's algorithm beside well-batched NumPy too."""

from functools import partial
from itertools import pairwise, product

import numpy as np
import torch
import torchcrf

import seqkern as sk

from ..timing import Call, Table, race
from ..workloads import lognormal_lengths, normal

# Sequences that NumPy advances together: enough for long loops; more gained nothing.
LANES = 128


def numpy_viterbi(
    emissions: np.ndarray,
    offsets: np.ndarray,
    transitions: np.ndarray,
    start: np.ndarray,
    end: np.ndarray,
) -> np.ndarray:
    """Each row's tag on its sequence's best path."""
    arriving = transitions.T.copy()
    scores, bounds, _ = sk.to_time_major(emissions, offsets)
    steps = [scores[first:last] for first, last in pairwise(bounds.tolist())]
    steps[0] += start
    # Adding rows laid out in full is three times as fast as broadcasting rows this short.
    tiled = np.tile(transitions, min(LANES, len(steps[0])))
    for before, now in pairwise(steps):
        for first in range(0, len(now), LANES):
            lanes = now[first : first + LANES]
            sums = before[first : first + len(lanes)].T.repeat(len(transitions), axis=1)
            sums += tiled[:, : lanes.size]
            lanes += sums.max(axis=0).reshape(lanes.shape)
    # Finding only the winners' predecessors afterwards is cheaper than an argmax for every tag.
    tags = [np.empty(0, np.intp)]
    for now in reversed(steps):
        going = len(tags[-1])
        now[:going] += arriving[tags[-1]]
        now[going:] += end
        tags.append(now.argmax(axis=1))
    return sk.from_time_major(np.concatenate(tags[::-1]), offsets)


def contenders(emissions: np.ndarray, offsets: np.ndarray) -> dict[str, list[Call]]:
    """For each operation, seqkern's call and then the peers'. Padding is not timed."""
    count = emissions.shape[1]
    layer = torchcrf.CRF(count).to(torch.from_numpy(emissions).dtype)
    parameters = layer.transitions, layer.start_transitions, layer.end_transitions
    model = [parameter.detach().numpy() for parameter in parameters]
    for seed, scores in enumerate(model):
        scores[...] = normal(scores.shape, seed=seed)
    tags = np.random.default_rng(0).integers(0, count, len(emissions))
    padded, padded_tags, mask = (
        torch.from_numpy(sk.pad(rows, offsets)).transpose(0, 1).contiguous()
        for rows in (emissions, tags, np.ones(len(tags), bool))
    )
    leaf = padded.detach().requires_grad_()
    return {
        "crf.decode": [
            partial(sk.crf.decode, emissions, offsets, *model),
            partial(numpy_viterbi, emissions, offsets, *model),
        ],
        "crf.loss": [
            partial(sk.crf.loss, emissions, offsets, tags, *model),
            partial(torch.inference_mode()(layer), padded, padded_tags, mask),
        ],
        "crf.vjp": [
            lambda: sk.crf.vjp(emissions, offsets, tags, *model).backward(),
            lambda: torch.autograd.grad(
                layer(leaf, padded_tags, mask), [leaf, *parameters], allow_unused=True
            ),
        ],
        "crf.marginals": [
            partial(sk.crf.marginals, emissions, offsets, *model),
            lambda: torch.autograd.grad(layer._compute_normalizer(leaf, mask).sum(), leaf),
        ],
    }


def measure(table: Table, operation: str, peer: str) -> Table:
    for count, (batch, sigma) in product((9, 57), ((1, 0), (32, 0.6), (32, 0), (256, 0.6))):
        offsets = sk.offsets_from_lengths(lognormal_lengths(batch, 24, sigma, 100))
        calls = contenders(3 * normal((offsets[-1], count)), offsets)[operation]
        seconds = race(dict(zip(("seqkern", peer), calls, strict=True)), rounds=2)
        table.add(f"{count} tags, {batch} {'uneven' if sigma else 'equal'} sequences", seconds)
    return table


def decoding(threads: int) -> Table:
    return measure(Table("Viterbi's algorithm"), "crf.decode", "NumPy")


def training(threads: int) -> Table:
    return measure(Table("A CRF's loss and its gradients"), "crf.vjp", "pytorch-crf")
