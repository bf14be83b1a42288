"""The engine's rules against the ways that they do not take, and its speed at every width."""

from collections.abc import Callable
from functools import partial

import numpy as np

import seqkern as sk
from seqkern import _core
from seqkern._base import choices

from ..timing import Call, Table, duration, geometric_mean, race
from ..workloads import layer_of, normal

SHAPES, WRONG = 40, 1.1  # for each rule; and the loss that is more than noise
GATES = {"GRU": 3, "LSTM": 4}
WIDTHS = (*range(40, 137), *range(144, 273, 8), 150, 199, 250, 255, 300, 304, 500, 512)
# A description of a case, and what prepares its call.
Case = tuple[str, Callable[[], Call]]


def size(rng: np.random.Generator, least: int, most: int) -> int:
    return int(np.exp(rng.uniform(np.log(least), np.log(most + 1))))


def cell_weights(cell: str, inputs: int, hidden: int) -> list[np.ndarray]:
    return [normal((GATES[cell] * hidden, n), np.float32) / n**0.5 for n in (inputs, hidden)]


def dense_case(depth: int, outputs: int, rows: int, precision: str) -> Case:
    weight, x = normal((outputs, depth), np.float32) / depth**0.5, normal((rows, depth), np.float32)
    name = f"{rows} x {depth} to {outputs}, {precision}"
    return name, lambda: partial(sk.Dense(weight, precision=precision), x)


def layer_case(rng: np.random.Generator, hidden: int, sequences: int) -> Case:
    cell, inputs = rng.choice(list(GATES)), size(rng, 2, 2 * hidden)
    lengths = 1 + rng.lognormal(np.log(size(rng, 4, 60)), rng.uniform(0, 0.8), sequences)
    offsets = sk.offsets_from_lengths(lengths.astype(int))
    weights, x = cell_weights(cell, inputs, hidden), normal((offsets[-1], inputs), np.float32)
    name = f"{cell} {inputs} to {hidden}, {sequences} sequences, {len(x)} rows"
    return name, lambda: partial(layer_of(weights), x, offsets)


def one_call_case(rng: np.random.Generator) -> Case:
    hidden, rows = size(rng, 64, 600), size(rng, 1, 16)
    x, h = normal((rows, 3 * hidden), np.float32), normal((rows, hidden), np.float32)
    weight = normal((hidden, 3 * hidden), np.float32) / hidden**0.5
    return f"gru_unit, {rows} x {hidden}", lambda: partial(sk.gru_unit, x, h, weight)


DRAWS: dict[str, Callable[[np.random.Generator], Case]] = {
    "integers": lambda rng: dense_case(
        size(rng, 16, 256), size(rng, 16, 256), size(rng, 16, 500), rng.choice(["int16", "int8"])
    ),
    "dot products": lambda rng: dense_case(
        size(rng, 16, 1000), size(rng, 1, _core.vector_length() - 1), size(rng, 1, 500), "full"
    ),
    "BLAS in place": one_call_case,
    "transposed lanes": lambda rng: layer_case(rng, size(rng, 2, 120), size(rng, 8, 1000)),
    "split products": lambda rng: layer_case(rng, size(rng, 150, 500), size(rng, 1, 16)),
}


def both_ways(choice: str, prepare: Callable[[], Call]) -> tuple[float, float]:
    """The seconds of the way that the rule takes, and of the other."""

    def forced(way: bool, call: Call) -> object:
        choices.force(choice, way)
        return call()

    calls = {way: partial(forced, way, forced(way, prepare)) for way in (False, True)}
    seconds = race(calls, rounds=3, budget=0.01, settle=0)
    choices.force(choice, None)
    taken = choices.last_ruling(choice)
    return seconds[taken], seconds[not taken]


def wrong_choices(threads: int) -> Table:
    table, rng = Table(f"Choices that lose over {WRONG - 1:.0%}"), np.random.default_rng(0)
    notes = []
    for choice, draw in DRAWS.items():
        if choice == "split products" and threads == 1:
            continue
        losses = []
        for name, prepare in (draw(rng) for _ in range(SHAPES)):
            taken, other = both_ways(choice, prepare)
            losses.append(max(1, taken / other))
            if losses[-1] > WRONG:
                times = {"taken": duration(taken), "the other": duration(other)}
                row = {"rule": choice, "said": str(choices.last_ruling(choice)), "case": name}
                table.rows.append(row | times | {"loss": f"{losses[-1]:.2f}x"})
        notes.append(f"{choice} {geometric_mean(losses):.2f}x and {max(losses):.2f}x")
    table.note = f"The mean and worst losses over {SHAPES} shapes each: {'; '.join(notes)}."
    return table


def every_width(threads: int) -> Table:
    """E = H, on 300 sequences of 12 steps."""
    table, widths = Table("Every width, as a share of the rate at 256"), sorted(WIDTHS)
    for cell in GATES:
        for mode in "inference", "training":
            calls = {}
            for hidden in widths:
                layer = layer_of(cell_weights(cell, hidden, hidden))
                x = normal((300, 12, hidden), np.float32)
                train = partial(lambda layer, x: layer.vjp(x).backward(x), layer, x)
                calls[hidden] = train if mode == "training" else partial(layer, x)
            seconds = race(calls, rounds=4, budget=0, settle=0)
            shares = {h: h * h / seconds[h] / (256**2 / seconds[256]) for h in widths}
            losses = {h: seconds[h] / min(seconds[w] for w in widths if w >= h) for h in widths}
            lowest, worst = (
                min(widths[widths.index(64) :], key=shares.get),
                max(losses, key=losses.get),
            )
            row = {"case": f"{cell} {mode}"}
            row |= {str(h): f"{shares[h]:.0%}" for h in (48, 64, 72, 100, 128, 150, 200, 500)}
            row["lowest from 64 up"] = f"{shares[lowest]:.0%} at {lowest}"
            table.rows.append(
                row | {"most over a wider one": f"{losses[worst] - 1:.0%} at {worst}"}
            )
    return table
