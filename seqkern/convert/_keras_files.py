"""Opens Keras's files, and reads their arrays. It needs h5py, and never Keras."""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from seqkern._adapter_api import Array
from seqkern.convert import _keras_archive, _keras_hdf5
from seqkern.convert._keras_hdf5 import decoded
from seqkern.convert._keras_layers import SavedLayer, read_model

_MEMBERS = "config.json", "metadata.json", "model.weights.h5"
# A file may unpack to _FREE_BYTES plus _MOST_GROWTH times its size. That is ample: Keras compresses
# nothing, and trained weights hardly compress at all.
_FREE_BYTES, _MOST_GROWTH = 4 << 20, 16
# The charge for each byte of JSON, which takes many times its size once parsed. This is the highest
# charge that lets any uncompressed file be opened.
_JSON_GROWTH = _MOST_GROWTH
# What h5py, zipfile and json raise for a broken file, and our own walk for a malformed config.
_READ_ERRORS = (
    *(OSError, RuntimeError, EOFError, zlib.error, zipfile.BadZipFile),
    *(json.JSONDecodeError, UnicodeError, LookupError, TypeError, AttributeError),
)


class Allowance:
    """The bytes that may still be read from a file."""

    def __init__(self, file_bytes: int) -> None:
        self._left = self._limit = _FREE_BYTES + _MOST_GROWTH * file_bytes

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise ValueError(
                f"it unpacks to more than {self._limit:,} bytes, the limit for a file of its size; "
                "if you trust it, load it in Keras and save it again"
            )


class SavedModel:
    """An open Keras file, and its tree of layers as `model`.

    A file of weights alone has no config, and may not record Keras's major `version`.
    """

    def __init__(self, file: Any, config: Any, version: Any, allowance: Allowance) -> None:
        self.version = None if version is None else _major_version(decoded(version))
        self.has_config, self._allowance = config is not None, allowance
        items: dict[str, Any] = {}
        file.visititems(items.__setitem__)  # it follows no links, which could lead to other files
        is_older = "layer_names" in file.attrs or "layer_names0" in file.attrs
        if config is not None:
            self.model = _read_config(json.loads(config))
            if "model_config" in file.attrs:
                _keras_hdf5.give_weights(self.model, items, self.version or 2)
            else:
                _keras_archive.give_weights(self.model, items, self.version or 3)
        elif is_older or "model_weights" in items:
            group = "" if is_older else "model_weights/"
            inside = {path.removeprefix(group): item for path, item in items.items()}
            self.model = _keras_hdf5.guess_model(items.get(group[:-1], file), inside)
        else:
            self.model = _keras_archive.guess_model(items)

    def weights_of(self, layer: SavedLayer) -> dict[str, Array]:
        with _reading():
            return {role: self._read(dataset) for role, dataset in layer.weights.items()}

    def _read(self, dataset: Any) -> Array:
        """Read a dataset, once it is known to be in this file and within the allowance."""
        is_unwritten = dataset.size and not dataset.id.get_storage_size()
        if dataset.external or dataset.is_virtual or is_unwritten:
            raise ValueError(f"it claims an array of shape {dataset.shape} that it does not hold")
        # A layer allocates for each row of an empty array, and HDF5 for a whole chunk.
        numbers = max(math.prod(max(n, 1) for n in dataset.shape), math.prod(dataset.chunks or ()))
        self._allowance.spend(numbers * max(dataset.dtype.itemsize, 4))
        array: Array = np.asarray(dataset[()])
        if array.dtype == "V2":  # bfloat16, the upper half of a float32
            return (array.view("<u2").astype(np.uint32) << 16).view(np.float32)
        return array


@contextmanager
def open_model(path: Path) -> Iterator[SavedModel]:
    """Open an HDF5 file, a .keras archive, or the folder that such an archive unzips to."""
    if not path.is_dir():
        path.open("rb").close()  # a missing file gets Python's own error
    elif not (path / _MEMBERS[0]).exists():
        raise ValueError(
            "it is a folder with no config.json, such as a SavedModel; load it in Keras, "
            "and save it as a .keras file"
        )
    with _reading():
        files = [path / name for name in _MEMBERS] if path.is_dir() else [path]
        allowance = Allowance(sum(each.stat().st_size for each in files))
        if h5py.is_hdf5(path):  # before TensorFlow 2.13, a .keras file was one too
            file = h5py.File(path, "r")
            config, version = file.attrs.get("model_config"), file.attrs.get("keras_version")
        else:
            members = map(Path.read_bytes, files) if path.is_dir() else _unzip(path, allowance)
            config, metadata, weights = members
            version = json.loads(metadata)["keras_version"]
            file = h5py.File(io.BytesIO(weights), "r")
    with file:
        with _reading():
            saved = SavedModel(file, config, version, allowance)
        yield saved


@contextmanager
def _reading() -> Iterator[None]:
    """Turn any error from reading a broken file into a ValueError."""
    try:
        yield
    except _READ_ERRORS as error:
        raise ValueError(f"it is cut short, damaged, or not a Keras model ({error!r})") from None


def _unzip(path: Path, allowance: Allowance) -> Iterator[bytes]:
    """Yield the bytes of each of _MEMBERS, after charging their sizes to the allowance."""
    with zipfile.ZipFile(path) as archive:
        members = list(map(archive.getinfo, _MEMBERS))
        *texts, weights = (member.file_size for member in members)
        allowance.spend(_JSON_GROWTH * sum(texts) + weights)
        for member in members:
            # zipfile unpacks the other methods whole, whatever size a member claims.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it has an unusual compression; unzip it, and pass the folder")
            with archive.open(member) as file:
                yield file.read(member.file_size)


def _major_version(version: str) -> int:
    if version.partition(".")[0] not in ("2", "3"):
        raise ValueError(f"it is from Keras {version}, but only Keras 2 and 3 are supported")
    return int(version[0])


def _read_config(entry: Any) -> SavedLayer:
    model = read_model(entry)
    if not model.is_model:
        raise ValueError(
            f"it holds a {entry['class_name']}, a subclass whose layers the file does not "
            "describe; load it in Keras, and convert its layers one by one"
        )
    return model
