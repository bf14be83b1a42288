"""How busy 16 and 64 threads would be, by simulation."""

import numpy as np

from ..peak import compiled
from ..timing import Table
from ..workloads import WORKLOADS, lognormal_lengths


def occupancy(threads: int) -> Table:
    model = compiled("bench.peers.schedule_model")
    table = Table("Simulated share of the time that threads are busy")
    table.note = "In brackets is the most that any schedule of whole sequences could reach."
    for name, w in WORKLOADS.items():
        lengths = lognormal_lengths(w.batch, w.median, w.sigma, w.cap)
        table.rows.append({"case": name})
        for count in (16, 64):
            end = max(model.finish_times(np.cumsum([0, *lengths]), lengths.max(), count))
            share = lengths.sum() / count
            table.rows[-1][f"{count} threads"] = (
                f"{share / end:.0%} ({min(1, share / lengths.max()):.0%})"
            )
    return table
