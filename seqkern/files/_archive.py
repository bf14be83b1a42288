"""The container behind `save` and `load`: an uncompressed .npz file whose members are all checked.

docs/format.md describes it. A zip's own checksums only show damage; the list of them in
``seqkern.json`` also shows a member that a zip tool replaced or dropped.
"""

import json
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from seqkern._types import Array

VERSION = 1
_INDEX, _VALUE = "seqkern.json", "value.json"
_ZIP_START = b"PK\x03\x04"
_NAME_AT = 30  # where the name begins in the header before each member
# Small enough to stay in the cache between its copy and its checksum.
_CHUNK_BYTES = 1 << 18
# By default a file's models may take a base amount of memory, plus a multiple of the file's size.
# An embedded model keeps every token's gates, which for 50 features and a two-way LSTM of 512 is
# 82 times its table.
_BASE_BYTES, _MOST_GROWTH = 32 << 20, 128
# What zipfile and json raise for bytes that they cannot parse.
_PARSE_ERRORS = zipfile.BadZipFile, EOFError, OverflowError, RuntimeError, ValueError, struct.error


class BadFileError(ValueError):
    """A file cannot be loaded. `load` puts the file's name before the message."""


def altered(reason: object) -> BadFileError:
    return BadFileError(f"is damaged or was altered after it was saved: {reason}")


def newer(reason: str) -> BadFileError:
    return BadFileError(f"was saved by a newer seqkern: {reason}. Upgrade seqkern to load it")


def write(file: IO[bytes], description: Any, arrays: Sequence[Array]) -> None:
    # Members get ZipInfo's fixed date, so equal values give equal files.
    with zipfile.ZipFile(file, "w") as archive:
        for number, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                _write_array(member, array)
        archive.writestr(zipfile.ZipInfo(_VALUE), _json_bytes(description))
        checksums = {member.filename: member.CRC for member in archive.infolist()}
        index = {"version": VERSION, "crc32": checksums}
        archive.writestr(zipfile.ZipInfo(_INDEX), _json_bytes(index))


def _json_bytes(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "surrogatepass")


def _write_array(member: IO[bytes], array: Array) -> None:
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(member, header)
    data = _bytes_of(np.ascontiguousarray(array))
    for start in range(0, len(data), _CHUNK_BYTES):
        # A copy, so that the checksum fits even if another thread is updating the array.
        member.write(data[start : start + _CHUNK_BYTES].tobytes())


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class Reader:
    """Checks a saved file, and reads its description and arrays.

    Each array can be read only once, so they cannot take more memory than the file's own size.
    """

    def __init__(self, file: IO[bytes], max_bytes: float | None) -> None:
        self.size = file.seek(0, os.SEEK_END)
        self._limit = _BASE_BYTES + _MOST_GROWTH * self.size if max_bytes is None else max_bytes
        self._spent = 0
        self._file: Any = file
        self._unread = {member.filename: member for member in _open_zip(file).infolist()}
        file.seek(_NAME_AT)
        begins_as_ours = file.read(5) == b"0.npy"
        if not begins_as_ours and not self._unread.keys() & {_INDEX, _VALUE}:
            raise BadFileError(
                "is a zip file that seqkern.save did not write. numpy.load reads plain .npz "
                "files, and seqkern.convert takes the models of other libraries"
            )
        self._check_sizes()
        self._check_index(self._read_json(_INDEX))
        self.description = self._read_json(_VALUE)

    def spend(self, size: int) -> None:
        """Count memory that a model is about to take, and raise if that passes the limit."""
        self._spent += size
        if self._spent > self._limit:
            raise BadFileError(
                f"has models that take at least {self._spent:,} bytes, over the limit of "
                f"{self._limit:,.0f}; if you trust it, pass a larger max_bytes, such as math.inf"
            )

    def _check_sizes(self) -> None:
        members = self._unread.values()
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise altered("its members are compressed, and seqkern.save compresses none")
        claimed = sum(max(member.file_size, member.compress_size) for member in members)
        if claimed > self.size:
            raise altered(f"it claims {claimed} bytes, but has {self.size}")
        if not all(0 <= member.header_offset < self.size for member in members):
            raise altered("a member lies outside it")

    def _check_index(self, index: Any) -> None:
        match index:
            case {"version": int(version)} if version > VERSION:
                raise newer(f"it has format version {version}, and this one reads up to {VERSION}")
            case {"version": 1, "crc32": dict(expected)}:
                found = {name: member.CRC for name, member in self._unread.items()}
                for name in sorted(found.keys() | expected.keys()):
                    if found.get(name) != expected.get(name):
                        raise altered(f"{name} was changed, added or removed")
            case _:
                raise altered(f"{_INDEX} lacks the format version or the checksums")

    def _take(self, name: str) -> zipfile.ZipInfo:
        if name not in self._unread:
            raise altered(f"{name} is missing, or is used twice")
        return self._unread.pop(name)

    def _read_json(self, name: str) -> Any:
        member = self._take(name)
        self._read_end(member, memoryview(text := bytearray(member.file_size)))
        try:
            return json.loads(text)
        except _PARSE_ERRORS as error:
            raise altered(error) from None

    def array(self, number: int, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
        """Read an array as the description gives it. Its .npy header is only for other readers."""
        member = self._take(f"{number}.npy")
        size = math.prod(shape) * dtype.itemsize
        if not 0 <= size < member.file_size:
            raise altered(f"{member.filename} claims {size} bytes, but has {member.file_size}")
        array = np.empty(shape, dtype)
        self._read_end(member, _bytes_of(array))
        return array

    def _read_end(self, member: zipfile.ZipInfo, data: memoryview) -> None:
        """Fill `data` with a member's last bytes, and check the whole member's checksum.

        ZipFile.open would copy the bytes twice more.
        """
        self._file.seek(member.header_offset + _NAME_AT - 4)
        sizes = self._file.read(4)  # of the name and of the extra field
        skipped = int.from_bytes(sizes[:2], "little") + int.from_bytes(sizes[2:], "little")
        checksum = zlib.crc32(self._file.read(skipped + member.file_size - len(data))[skipped:])
        for start in range(0, len(data), _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            if self._file.readinto(chunk) != len(chunk):
                raise altered(f"{member.filename} runs past its end")
            checksum = zlib.crc32(chunk, checksum)
        if checksum != member.CRC:
            raise altered(f"{member.filename} does not match its checksum")


def _open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    file.seek(0)
    start = file.read(32)
    if not _ZIP_START.startswith(start[:4]):
        raise BadFileError(f"is not a file from seqkern.save, or was altered: it begins {start!r}")
    try:
        archive = zipfile.ZipFile(file) if zipfile.is_zipfile(file) else None
    except _PARSE_ERRORS as error:
        raise altered(error) from None
    if archive is None:
        raise BadFileError("is cut short: the table of contents at its end is missing")
    # What zipfile found may be the table of another zip, saved here as an array of bytes.
    if min((member.header_offset for member in archive.infolist()), default=0) > 0:
        raise BadFileError("is cut short or was altered: its table of contents does not fit it")
    return archive
