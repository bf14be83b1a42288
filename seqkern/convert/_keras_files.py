"""Finds the layers in Keras's .h5 and .keras files. It needs h5py, and never Keras."""

import io
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from seqkern._types import Array

_MODELS = "Sequential", "Functional", "Model"
# No compression in HDF5 itself does better.
_MOST_COMPRESSION = 1032
# What h5py, zipfile and json raise for a broken file, and our own walk for a malformed config.
_READ_ERRORS = (
    *(OSError, RuntimeError, EOFError, zlib.error, zipfile.BadZipFile),
    *(json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError),
)


class SavedLayer(NamedTuple):
    """A layer of a file. `datasets` are in the order of ``get_weights()``."""

    kind: str
    config: dict[str, Any]
    datasets: Sequence[Any]
    version: int

    def weights(self) -> list[Array]:
        with _reading():
            return [_read(dataset) for dataset in self.datasets]

    def part(self, key: str) -> "SavedLayer":
        """The layer or cell that this one wraps, with all of this one's weights."""
        with _reading():
            return self._replace(kind=_kind(self.config[key]), config=self.config[key]["config"])


@contextmanager
def saved_layers(path: Path) -> Iterator[dict[str, SavedLayer]]:
    """Each layer by its name, which for one in a nested model is ``"model/layer"``."""
    if path.is_dir():
        if not (path / "config.json").exists():
            raise ValueError(
                "it is a folder with no config.json, such as a SavedModel; load it in Keras, "
                "and save it as a .keras file"
            )
    else:
        path.open("rb").close()  # a missing file gets Python's own error
    with _reading():
        is_hdf5 = h5py.is_hdf5(path)  # before TensorFlow 2.13, a .keras file was one too
        if is_hdf5:
            file = h5py.File(path, "r")
            model, version = file.attrs.get("model_config"), file.attrs.get("keras_version")
        else:
            model, metadata, weights = _archive_members(path)
            file, version = h5py.File(weights, "r"), json.loads(metadata)["keras_version"]
    with file:
        if model is None:
            raise ValueError(
                "it holds no model, and weights alone do not record a layer's options; "
                "load them into the model in Keras, and use model.save(), not save_weights()"
            )
        with _reading():
            major = _major_version(_text(version))
            walk = _hdf5_layers if is_hdf5 else _archive_layers
            layers = dict(walk(_layer_entries(json.loads(model)), file, major))
        yield layers


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        raise ValueError(f"it is cut short, damaged, or not a Keras model ({error!r})") from None


def _archive_members(path: Path) -> tuple[bytes, bytes, io.BytesIO]:
    names = "config.json", "metadata.json", "model.weights.h5"
    if path.is_dir():
        model, metadata, weights = ((path / name).read_bytes() for name in names)
    else:
        with zipfile.ZipFile(path) as archive:
            model, metadata, weights = map(archive.read, names)
    return model, metadata, io.BytesIO(weights)


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _major_version(version: str) -> int:
    if version.partition(".")[0] not in ("2", "3"):
        raise ValueError(f"it is from Keras {version}, but only Keras 2 and 3 are supported")
    return int(version[0])


def _kind(entry: Mapping[str, Any]) -> str:
    """The class name. A user's class that shares the name of one of Keras's gets its module's."""
    module = str(entry.get("module", "keras"))
    is_keras = module.partition(".")[0] in ("keras", "tf_keras")
    return str(entry["class_name"]) if is_keras else f"{module}.{entry['class_name']}"


def _layer_entries(model: Mapping[str, Any]) -> list[dict[str, Any]]:
    config = model["config"]
    if isinstance(config, list):  # a Sequential, in early versions of Keras 2
        return config
    if "layers" not in config:
        raise ValueError(
            f"it holds a {model['class_name']}, a subclass whose layers the file does not "
            "describe; load it in Keras, and convert its layers one by one"
        )
    return list(config["layers"])


def _datasets_under(group: Any) -> dict[str, Any]:
    """By path. Links, which could lead to other files, are not followed."""
    found: dict[str, Any] = {}
    group.visititems(found.__setitem__)
    return {path: item for path, item in found.items() if isinstance(item, h5py.Dataset)}


def _hdf5_layers(
    entries: list[dict[str, Any]], file: Any, version: int
) -> Iterator[tuple[str, SavedLayer]]:
    """An .h5 file has a group for each layer of the outer model, which lists all its weights."""

    def walk(entry: dict[str, Any], path: str, weights: dict[str, Any]) -> Iterator[Any]:
        if _kind(entry) in _MODELS:
            for inner in _layer_entries(entry):
                # The list has frozen weights last, so only their names tell whose they are.
                name = inner["config"]["name"]
                own = {key: each for key, each in weights.items() if f"/{name}/" in f"/{key}"}
                is_model = _kind(inner) in _MODELS
                yield from walk(inner, f"{path}/{name}", weights if is_model else own)
        else:
            keys = sorted(weights, key=lambda key: "/backward_" in key)
            datasets = [weights[key] for key in keys]
            yield path, SavedLayer(_kind(entry), entry["config"], datasets, version)

    stored = _datasets_under(file)
    for entry in entries:
        name = entry["config"]["name"]
        group = f"model_weights/{name}"
        has_weights = any(path.startswith(f"{group}/") for path in stored)
        keys = map(_text, file[group].attrs["weight_names"]) if has_weights else ()
        yield from walk(entry, name, {key: stored[f"{group}/{key}"] for key in keys})


def _archive_layers(
    entries: list[dict[str, Any]], file: Any, version: int
) -> Iterator[tuple[str, SavedLayer]]:
    """A .keras file names a layer's group by its class: dense, dense_1, and so on."""
    # Some versions wrote Windows's separator, and TensorFlow 2.13 had another word for "layers".
    stored = {
        path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers"): dataset
        for path, dataset in _datasets_under(file).items()
    }

    def walk(entries: list[dict[str, Any]], group: str, prefix: str) -> Iterator[Any]:
        seen: Counter[str] = Counter()
        for entry in entries:
            word = _snake_case(entry["class_name"])
            own = f"{group}layers/{word}{f'_{seen[word]}' if seen[word] else ''}/"
            seen[word] += 1
            name = prefix + entry["config"]["name"]
            if _kind(entry) in _MODELS:
                yield from walk(_layer_entries(entry), own, f"{name}/")
            else:
                paths = [path for path in stored if path.startswith(own)]
                paths.sort(key=lambda path: ("/backward_layer/" in path, path))
                datasets = [stored[path] for path in paths]
                yield name, SavedLayer(_kind(entry), entry["config"], datasets, version)

    return walk(entries, "", "")


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", name).lower()


def _read(dataset: Any) -> Array:
    if dataset.external or dataset.nbytes > _MOST_COMPRESSION * dataset.id.get_storage_size():
        raise ValueError(f"it claims an array of shape {dataset.shape} that it does not hold")
    array: Array = np.asarray(dataset[()])
    if array.dtype == "V2":  # bfloat16, the upper half of a float32
        return (array.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return array
