"""Seeded random shapes for the public functions, each beside its peers. It lists the worst."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...timing import SETTLE_SECONDS, Call, Table, best_seconds, duration, geometric_mean
from . import graphs, indexing, layout, moving, recurrent, sequences, trees

DRAWS = int(os.environ.get("SWEEP_DRAWS", 24))  # per function
SEED = int(os.environ.get("SWEEP_SEED", 0))
ONLY = re.compile(os.environ.get("SWEEP_ONLY", ""))  # functions whose name matches
FAMILIES = (
    recurrent.sequences,
    recurrent.stacks,
    recurrent.steps,
    recurrent.dense,
    layout.layouts,
    indexing.one_axis,
    indexing.many_axes,
    trees.building,
    trees.along_paths,
    trees.over_classes,
    trees.from_tables,
    sequences.pools,
    sequences.bags,
    sequences.chains,
    sequences.optimizers,
    moving.files,
    moving.converters,
    graphs.sessions,
)


class Result(NamedTuple):
    speedup: float
    function: str
    case: str
    ours: float
    theirs: float


def measure(calls: list[Call], threads: int) -> tuple[float, float]:
    """seqkern's seconds and the best peer's. A close race gets more rounds, to shed the noise."""
    seconds = np.full(len(calls), np.inf)
    for _ in range(3):
        time.sleep(SETTLE_SECONDS * (threads > 1))
        seconds = np.minimum(seconds, [best_seconds(call, 0.01) for call in calls])
        if seconds[1:].min() > 1.2 * seconds[0]:
            break
    return seconds[0], seconds[1:].min()


def results(threads: int) -> Iterator[Result]:
    for number, family in enumerate(FAMILIES):
        for draw in range(DRAWS):
            case, contenders = family(np.random.default_rng([SEED, number, draw]), threads)
            wanted = list(filter(ONLY.search, contenders))
            for function in wanted:
                ours, theirs = measure(contenders[function], threads)
                yield Result(theirs / ours, function, case, ours, theirs)


def worst(threads: int) -> Table:
    found, by_function = sorted(results(threads)), defaultdict(list)
    for result in found:
        by_function[result.function].append(result)
    table = Table(f"The calls that lose any of {len(found):,} random cases")
    for cases in (each for each in by_function.values() if each[0].speedup < 1):
        speedup, function, case, ours, theirs = cases[0]
        table.rows.append(
            {
                "call": function,
                "worst case": case,
                "seqkern": duration(ours),
                "best peer": duration(theirs),
                "speed-up": f"{speedup:.2f}x",
                "cases behind": f"{sum(each.speedup < 1 for each in cases)} of {len(cases)}",
            }
        )
    means = sorted(
        (geometric_mean(each.speedup for each in cases), name)
        for name, cases in by_function.items()
    )
    table.note = (
        f"{sum(result.speedup < 1 for result in found)} cases are behind in all. Geometric means: "
        f"{'; '.join(f'{name} {mean:.1f}x' for mean, name in means)}."
    )
    return table
