"""The session."""

import os
from typing import Any

import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from seqkern._types import Precision
from seqkern.convert._onnx_graph import FilePath, external_files, load_external_data
from seqkern.dense import Dense
from seqkern.onnx._options import (
    changeable_initializers,
    pool_threads,
    refuse_other_uses,
    register_operators,
)
from seqkern.onnx._rewrite import Outcome, leave_alone, rewrite

Source = FilePath | bytes
# The rewritten model goes to ONNX Runtime as one message, which cannot pass 2 GiB.
_MOST_BYTES = 2_000_000_000


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """An ``onnxruntime.InferenceSession`` whose GRU and LSTM nodes run on seqkern.

    So do its constant matrix products and 1-D convolutions, where that is faster. Every other node,
    and every method, is ONNX Runtime's. seqkern's nodes run on the session's own threads, and never
    take the GIL.

    Parameters
    ----------
    model : path-like, bytes or onnx.ModelProto
        It is not changed.
    sess_options : onnxruntime.SessionOptions, optional
    precision : {"full", "int16", "int8"}
        Of the replaced nodes. The integer precisions are faster and approximate, and need no
        calibration.
    **options
        For ONNX Runtime, such as ``providers``.

    Examples
    --------
    >>> import onnx.parser, seqkern.onnx
    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 8, opset_import: ["": 14]>
    ...     g (float[T, B, 1] x) => (float[T, 1, B, 1] y)
    ...     <float[1, 3, 1] w = {1, 2, 3}> { y = GRU <hidden_size = 1> (x, w, w) }''')
    >>> session = seqkern.onnx.InferenceSession(model)
    >>> session.replaced, session.skipped
    (['y'], {})
    >>> session.run(None, {"x": np.ones((5, 2, 1), np.float32)})[0].shape
    (5, 1, 2, 1)
    """

    def __init__(
        self,
        model: Source | onnx.ModelProto,
        sess_options: onnxruntime.SessionOptions | None = None,
        *,
        precision: Precision = "full",
        **options: Any,
    ) -> None:
        Dense([[0.0]], precision=precision)  # refuses a wrong one, though no node may use it
        if not isinstance(sess_options, onnxruntime.SessionOptions | None):
            kind = type(sess_options).__name__
            raise TypeError(f"sess_options must be an onnxruntime.SessionOptions, not {kind}")
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        if not isinstance(source, str | os.PathLike | bytes):
            kind = type(model).__name__
            raise TypeError(f"model must be a path, bytes or an onnx.ModelProto, not {kind}")
        try:
            source, self._outcome = _adapt(source, sess_options, precision, options)
        except (OSError, DecodeError, RecursionError, TypeError, ValueError) as error:
            # ONNX Runtime has its own errors for a bad file, and a format of its own.
            self._outcome = Outcome(skipped={"model": f"seqkern cannot read it: {error}"})
        if self._outcome.replaced:
            sess_options = sess_options or onnxruntime.SessionOptions()
            register_operators(sess_options)
        super().__init__(source, sess_options, **options)

    @property
    def replaced(self) -> list[str]:
        """The names of the nodes that run on seqkern. An unnamed node goes by its first output."""
        return list(self._outcome.replaced)

    @property
    def skipped(self) -> dict[str, str]:
        """Why each recurrent node that stays with ONNX Runtime does so, by name."""
        return dict(self._outcome.skipped)


def _adapt(
    source: Source,
    sess_options: onnxruntime.SessionOptions | None,
    precision: Precision,
    options: dict[str, Any],
) -> tuple[Source, Outcome]:
    """The model for ONNX Runtime to load, and what became of its nodes."""
    if isinstance(source, bytes):
        model = onnx.load_from_string(source)
    else:
        model = onnx.load(source, format="protobuf", load_external_data=False)
    try:
        refuse_other_uses(sess_options, options)
        if not isinstance(source, bytes):
            files = {source, *(file for _, file in external_files(model, source))}
            if sum(map(os.path.getsize, files)) > _MOST_BYTES:
                raise ValueError("the model and its external data are over 2 GB")
            load_external_data(model, source)
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        return source, leave_alone(model, str(error))
    changeable = changeable_initializers(model, sess_options)
    outcome = rewrite(model, precision, pool_threads(sess_options), changeable)
    return model.SerializeToString() if outcome.replaced else source, outcome
