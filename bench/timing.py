"""Timing on a noisy machine, and the tables that report it."""

import math
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

Call = Callable[[], object]
Key = TypeVar("Key", bound=Hashable)

# Long enough for the previous library's idle threads to stop spinning.
SETTLE_SECONDS = 0.12


def best_seconds(call: Call, budget: float) -> float:
    best, repeats, end = math.inf, 1, time.perf_counter() + budget
    for sample in range(10**6):
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        now = time.perf_counter()
        best = min(best, (now - start) / repeats)
        repeats = max(1, int(2e-4 / best))  # so that reading the clock does not count
        if now > end and sample:
            break
    return best


def race(
    calls: Mapping[Key, Call], rounds: int = 4, budget: float = 0.1, settle: float = SETTLE_SECONDS
) -> dict[Key, float]:
    """The best seconds of each call. They take turns, so all meet the same noise."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(settle)
            best[name] = min(best[name], best_seconds(call, budget))
    return best


def fastest(calls: Iterable[Call]) -> Call:
    """The quickest of several ways to use one library."""
    return min(calls, key=lambda call: best_seconds(call, 0.03))


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.3g} µs"


def geometric_mean(values: Iterable[float]) -> float:
    logs = [math.log(value) for value in values]
    return math.exp(sum(logs) / len(logs))


@dataclass
class Table:
    title: str
    rows: list[dict[str, str]] = field(default_factory=list)
    speedups: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, Mapping[str, float]] = field(default_factory=dict)
    note: str = ""

    def add(self, case: str, seconds: Mapping[str, float], **more: str) -> None:
        """One row: everyone's time, and seqkern's speed-up over the best of the others."""
        peers = [value for name, value in seconds.items() if not name.startswith("seqkern")]
        self.seconds[case] = seconds
        self.speedups[case] = min(peers) / seconds["seqkern"]
        times = {name: duration(value) for name, value in seconds.items()}
        self.rows.append({"case": case, **times, "speed-up": f"{self.speedups[case]:.2f}x", **more})

    def markdown(self) -> str:
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        lines = [columns, ["---"] * len(columns)]
        lines += [[row.get(name, "") for name in columns] for row in self.rows]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join(filter(None, [f"### {self.title}", body, self.note]))
