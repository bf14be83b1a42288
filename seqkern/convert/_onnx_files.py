"""Reads an ONNX file, and the tensors that it keeps in other files. It imports onnx."""

import math
import os
from collections.abc import Iterator
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

FilePath: TypeAlias = str | os.PathLike[str]
Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto


def load_model(model: Any) -> onnx.ModelProto:
    """Load a private copy of a model from a file, its bytes or a proto, with any external data.

    Bytes and protos have no folder, so their external data stays unread.
    """
    if isinstance(model, onnx.ModelProto):
        (own := onnx.ModelProto()).CopyFrom(model)
        return own
    try:
        if isinstance(model, bytes):
            return onnx.load_from_string(model)
        if isinstance(model, str | os.PathLike):
            load_external_data(loaded := onnx.load(model, load_external_data=False), model)
            return loaded
        if hasattr(model, "read"):
            return onnx.load(model)
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        source = "model" if isinstance(model, bytes) else model
        raise ValueError(f"{source} is not a readable ONNX model: {error}") from None
    raise TypeError(
        f"model must be an onnx.ModelProto, its bytes or a file, not {type(model).__name__}"
    )


def bodies_in(model: onnx.ModelProto) -> Iterator[Body]:
    """Yield the model's graph, its functions, and the subgraphs of both."""
    waiting: list[Body] = [model.graph, *model.functions]
    for body in waiting:
        yield body
        waiting += [a.g for node in body.node for a in node.attribute if a.HasField("g")]


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """List the tensors whose numbers are in other files."""
    dense, sparse = [], []
    for body in bodies_in(model):
        attributes = [attribute for node in body.node for attribute in node.attribute]
        dense += [each.t for each in attributes if each.HasField("t")]
        sparse += [each.sparse_tensor for each in attributes if each.HasField("sparse_tensor")]
        if isinstance(body, onnx.GraphProto):
            dense += body.initializer
            sparse += body.sparse_initializer
    dense += [part for tensor in sparse for part in (tensor.values, tensor.indices)]
    return list(filter(uses_external_data, dense))


def external_file(location: str, model_path: FilePath) -> str:
    """Find a file of external data, which may not lie outside the model's folder.

    As in ONNX Runtime, a link may lead beside the model's real file: Hugging Face's cache holds
    every file as such a link.
    """
    folder = os.path.dirname(os.path.abspath(model_path))
    file = os.path.realpath(os.path.join(folder, location))
    allowed = os.path.realpath(folder), os.path.dirname(os.path.realpath(model_path))
    if os.path.isabs(location) or not any(file.startswith(os.path.join(a, "")) for a in allowed):
        raise ValueError(f"its external data {location!r} is outside its folder")
    if not os.path.isfile(file):
        raise ValueError(f"its external data {location!r} is missing")
    return file


def load_external_data(model: onnx.ModelProto, path: FilePath) -> None:
    """Read every external tensor into the model. ``onnx.load`` refuses links, and misses some."""
    for tensor in external_tensors(model):
        place = ExternalDataInfo(tensor)
        with open(external_file(place.location, path), "rb") as file:
            left = file.seek(0, os.SEEK_END) - file.seek(place.offset or 0)
            tensor.raw_data = file.read(min(left, place.length or _bytes_in(tensor)))
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _bytes_in(tensor: onnx.TensorProto) -> int:
    return math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth / 8)
