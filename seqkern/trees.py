"""Opens the pickles of version 0.1.0, which name this module. Use `seqkern.CodeTree` instead."""

from typing import Self, cast

from numpy.typing import ArrayLike

from seqkern import _core, code_tree
from seqkern.code_tree import Paths, _tables_of

__all__ = ["CodeTree", "Paths", "_tables_of"]


class CodeTree(code_tree.CodeTree):
    """The class whose builders those pickles call. The builders give a plain `seqkern.CodeTree`."""

    def __new__(cls) -> Self:
        return cast(Self, object.__new__(code_tree.CodeTree))

    @classmethod
    def huffman(cls, counts: ArrayLike) -> Self:
        """Rebuild a Huffman tree however many counts are zero, since weights were trained on it."""
        return cls._wrap(_core.huffman_tree(counts, any_zeros=True))
