"""Provides the file that `save` writes: a new one that replaces a path, or one already open."""

import errno
import glob
import io
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import IO, Any

if sys.platform != "win32":
    import fcntl

_PARTIAL = ".seqkern-{}.partial"
# Windows must close a file to rename it, so there a closed one counts as dead only at this age.
_SECONDS_TO_RENAME = 60
# Each process lists a folder once, since it may hold a million files.
_swept: set[tuple[int, str]] = set()


@contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """Give a new file, which takes the place of `path` once it is wholly on the disk."""
    target = os.path.realpath(path)  # a symbolic link stays one
    if exists := os.path.exists(target):
        if not os.path.isfile(target):
            raise ValueError(f"path must name a regular file, but {path!r} is a folder or device")
        if not os.access(target, os.W_OK):  # a rename would ignore the file's own protection
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    _remove_dead_saves(folder := os.path.dirname(target))
    try:
        with _partial_file(folder) as file:
            if exists:
                _copy_owner(target, file.fileno())
                shutil.copymode(target, file.name)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()
            os.replace(file.name, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), path) from None


@contextmanager
def _partial_file(folder: str) -> Iterator[IO[bytes]]:
    """Give a new file, locked to show that its save is alive. Remove it unless it is renamed."""
    is_ours = False
    while not is_ours:
        name = os.path.join(folder, _PARTIAL.format(os.urandom(8).hex()))
        try:
            with open(name, "xb") as file:
                if sys.platform != "win32":
                    with suppress(OSError):  # where there are no locks, nothing is swept
                        fcntl.flock(file, fcntl.LOCK_EX)
                if is_ours := os.path.exists(name):  # it may have been swept before the lock
                    yield file
        finally:
            with suppress(OSError):
                os.remove(name)


def _remove_dead_saves(folder: str) -> None:
    """Remove the partial files that crashed saves have left in a folder."""
    if (key := (os.getpid(), folder)) in _swept:
        return
    _swept.add(key)
    for name in glob.glob(os.path.join(glob.escape(folder), _PARTIAL.format("[0-9a-f]" * 16))):
        with suppress(OSError):  # it is alive, gone, or another user's
            if sys.platform == "win32":  # which removes no open file
                if time.time() - os.path.getmtime(name) > _SECONDS_TO_RENAME:
                    os.remove(name)
            elif os.path.isfile(name):
                with open(name, "rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    os.remove(name)


def _copy_owner(path: str, descriptor: int) -> None:
    """Give an open file the group and the owner of `path`, as far as that is allowed.

    It takes two calls: only root may change the owner, but an owner may choose any group of theirs.
    """
    if sys.platform != "win32":
        old = os.stat(path)
        for user, group in (-1, old.st_gid), (old.st_uid, -1):
            with suppress(OSError):
                os.fchown(descriptor, user, group)


def emptied(file: IO[bytes]) -> Any:
    """Make an open file ready to hold only what is written next, and give a stream into it."""
    start = size = 0
    with suppress(AttributeError, OSError, ValueError):  # a pipe or a compressor holds nothing
        if (start := file.tell()) == 0:
            size = file.seek(0, os.SEEK_END)
    if start:
        raise ValueError(
            f"the file is at position {start}, and load reads from its start; to replace what it "
            "holds, call seek(0) first"
        )
    if size:
        file.seek(0)
        file.truncate()
    elif _appends_to_something(file):
        raise ValueError("the file appends to what it holds, which load would read; use mode 'wb'")

    def write(data: bytes) -> int:
        done = file.write(data)
        while isinstance(file, io.RawIOBase) and done != len(data):  # it may take only a part
            done += file.write(data[done:])
        return len(data)

    # zipfile would go back to fill in sizes, which a file that is open for appending cannot.
    return SimpleNamespace(write=write, flush=file.flush)


def _appends_to_something(file: IO[bytes]) -> bool:
    """True if the file is open for appending, and is not empty.

    This asks the system, since a compressor reports position 0 whatever its file holds.
    """
    if sys.platform != "win32":
        with suppress(AttributeError, OSError, ValueError):
            appends = fcntl.fcntl(file.fileno(), fcntl.F_GETFL) & os.O_APPEND
            return bool(appends and os.fstat(file.fileno()).st_size)
    return False
