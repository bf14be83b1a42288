"""Saving models, trees and arrays to one file, and loading them without running any code."""

import math
import os
from typing import IO, Any

from seqkern._core import read_setting
from seqkern._types import Array


def save(path: str | os.PathLike[str] | IO[bytes], value: Any) -> None:
    """Write models, trees and arrays to one ``.npz`` file that holds no pickle.

    The file appears whole or not at all: after an error or a crash, an older one is still there.
    It loads on any CPU, and in later versions of seqkern.

    Parameters
    ----------
    path : path or binary file
        Used as it is, with no suffix added. An open file must be at its start, and loses what it
        held.
    value
        A seqkern model, a `CodeTree`, an array of numbers or text, a string, a number or None; or
        dicts, lists and tuples of these. A dict's keys are strings.

    Examples
    --------
    >>> import io
    >>> file = io.BytesIO()
    >>> sk.save(file, {"encoder": sk.GRU(np.ones((3, 2)), np.ones((3, 1))), "tags": ["B", "I"]})
    >>> sk.load(file)
    {'encoder': GRU(input_size=2, hidden_size=1, dtype=float64), 'tags': ['B', 'I']}
    """
    from seqkern.files import _archive, _targets, _values  # zipfile would slow down the import

    arrays: list[Array] = []
    description = _values.describe(value, arrays, ())
    if isinstance(path, str | bytes | os.PathLike):
        with _targets.replacing(os.fsdecode(path)) as file:
            _archive.write(file, description, arrays)
    else:
        _archive.write(_targets.emptied(_binary_file(path, "write")), description, arrays)


def load(path: str | os.PathLike[str] | IO[bytes], *, max_bytes: float | None = None) -> Any:
    """Read a file that `save` wrote. No code in it can run.

    A file that is cut short, altered or from a newer seqkern raises a ValueError that says which.

    Parameters
    ----------
    path : path or seekable binary file
    max_bytes : float, optional
        The most memory that the file's models may take. By default it is 32 MB plus 128 times the
        file's size. A file that needs more is refused before that is allocated.

    Returns
    -------
    The saved value. Each array is a writable copy of its own. Other libraries' kinds of dict, list
    and tuple come back as the plain ones.

    Examples
    --------
    >>> import io
    >>> file = io.BytesIO()
    >>> sk.save(file, [sk.CodeTree.balanced(6), np.arange(3.0)])
    >>> sk.load(file)
    [CodeTree(num_classes=6, depth=3), array([0., 1., 2.])]
    """
    from seqkern.files import _archive, _values

    if max_bytes is not None and max_bytes != math.inf:
        max_bytes = read_setting(max_bytes, "max_bytes")
    if isinstance(path, str | bytes | os.PathLike):
        with open(os.fsdecode(path), "rb") as file:
            return load(file, max_bytes=max_bytes)
    try:
        reader = _archive.Reader(_binary_file(path, "seek"), max_bytes)
        return _values.rebuild(reader.description, reader, 0)
    except _archive.BadFileError as error:
        name = repr(path.name) if hasattr(path, "name") else "the file"
        raise ValueError(f"{name} {error}") from None


def _binary_file(file: IO[bytes], method: str) -> IO[bytes]:
    if not hasattr(file, method) or hasattr(file, "encoding"):
        raise TypeError(f"path must be a path or a binary file, not {type(file).__name__}")
    return file
