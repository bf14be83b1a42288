"""asv suites for the layout functions."""

import seqkern as sk

from .workloads import lognormal_lengths, normal


class Layout:
    params = ([1, 16, 64],)
    param_names = ("columns",)

    def setup(self, columns: int) -> None:
        self.lengths = lognormal_lengths(4000, 20, 0.6, 64)
        self.batch = normal((self.lengths.sum(), columns)), sk.offsets_from_lengths(self.lengths)
        self.padded = sk.pad(*self.batch)

    def time_sequence_reverse(self, _: int) -> None:
        sk.sequence_reverse(*self.batch)

    def time_to_time_major(self, _: int) -> None:
        sk.to_time_major(*self.batch)

    def time_from_time_major(self, _: int) -> None:
        sk.from_time_major(*self.batch)

    def time_pad(self, _: int) -> None:
        sk.pad(*self.batch)

    def time_unpad(self, _: int) -> None:
        sk.unpad(self.padded, self.lengths)
