"""Converts ONNX models. It imports onnx only when it is called."""

from typing import Any

from seqkern._adapter_api import read_flag
from seqkern.convert._shared import errors_in, listing
from seqkern.recurrent import GRUStack, LSTMStack


def from_onnx(
    model: Any, *, batch_first: bool | None = None, ignore_initial_h: bool = False
) -> dict[str, GRUStack | LSTMStack]:
    """Convert every GRU and LSTM node of an ONNX model, subgraphs and functions included.

    It needs the ``onnx`` extra. Weights must be stored in the model, or computed from what is
    stored. A node's ``sequence_lens`` becomes your `offsets`, and its
    ``initial_h`` and ``initial_c`` your first state. To run the whole graph, use `seqkern.onnx`.

    Parameters
    ----------
    model : onnx.ModelProto, bytes, path-like or binary file
    batch_first : bool, optional
        Whether the results read 3-D input as (B, T, E) or (T, B, E). If it is left out, a node with
        ``layout=1`` gives the first, and one with ONNX's time-major default refuses 3-D input.
    ignore_initial_h : bool
        Accept nodes whose ``initial_h`` or ``initial_c`` is stored in the model and may not be
        zero. You must then pass that state in each call.

    Returns
    -------
    dict of str to GRUStack or LSTMStack
        One stack of one layer per node, in graph order. An unnamed node goes by its first output,
        and a repeated name gains ``#2``, ``#3`` and so on.

    Raises
    ------
    ValueError
        If there is no such node, or one is malformed or has an option that seqkern lacks.

    Examples
    --------
    >>> import onnx.parser
    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 8, opset_import: ["": 14]>
    ...     g (float[T, B, 1] x) => (float[T, 1, B, 1] y)
    ...     <float[1, 3, 1] w = {1, 2, 3}> { y = GRU <hidden_size = 1> (x, w, w) }''')
    >>> sk.convert.from_onnx(model, batch_first=True)
    {'y': GRUStack([GRU(input_size=1, hidden_size=1, dtype=float32, reset_after=False)])}
    """
    try:
        from seqkern.convert import _onnx_cells as cells
        from seqkern.convert._onnx_constants import Constants
        from seqkern.convert._onnx_files import load_model
        from seqkern.convert._onnx_graph import by_name, name_of, operator_of, read_graph
        from seqkern.convert._onnx_spelled_out import spelled_out_cells
    except ModuleNotFoundError as error:
        error.add_note('from_onnx needs onnx and onnx-ir: pip install "seqkern[onnx]"')
        raise

    ignore_initial_h = read_flag(ignore_initial_h, "ignore_initial_h")
    graph = read_graph(load_model(model))
    nodes, constants = list(graph.graph.all_nodes()), Constants(graph)
    stacks: dict[str, GRUStack | LSTMStack] = {}
    recurrent = (node for node in nodes if operator_of(node) in cells.CELL_OF_OPERATOR)
    for name, node in by_name(recurrent).items():
        with errors_in(f"{operator_of(node)} node {name!r}"):
            stacks[name] = cells.convert_node(node, constants.read, batch_first)
            if not ignore_initial_h:
                cells.refuse_stored_states(node, constants)
    if not stacks:
        for node, reason in spelled_out_cells(nodes).items():
            raise ValueError(f"model has no GRU or LSTM node; at {name_of(node)!r}, {reason}")
        operators = {str(operator_of(node)) for node in nodes}  # one that is not UTF-8 is bytes
        recurrent_first = sorted(operators, key=lambda op: (not op.endswith(("LSTM", "RNN")), op))
        raise ValueError(f"model has no GRU or LSTM node; found {listing(recurrent_first)}")
    return stacks
