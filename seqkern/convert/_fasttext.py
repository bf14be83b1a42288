"""Converts fastText's hierarchical softmax."""

import importlib
import os
from typing import Any

import numpy as np

from seqkern.code_tree import CodeTree
from seqkern.convert._shared import TreeModel, is_instance


def from_fasttext(model: Any) -> TreeModel:
    """Take the tree and output weights of a supervised ``loss="hs"`` model.

    Parameters
    ----------
    model : fastText model or path-like
        A loaded model, or its ``.bin`` or ``.ftz`` file. It may be quantized, but not with `qout`.

    Returns
    -------
    tree : CodeTree
        Class ``i`` is ``model.labels[i]``.
    weight : (classes - 1, dim) ndarray
        A copy, for use without a bias on the rows that ``model.get_sentence_vector`` gives.

    Examples
    --------
    >>> import fasttext, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "train.txt")
    ...     _ = path.write_text("__label__yes good\\n__label__no bad\\n")
    ...     model = fasttext.train_supervised(str(path), loss="hs", epoch=0, thread=1, verbose=0)
    >>> sk.convert.from_fasttext(model).tree
    CodeTree(num_classes=2, depth=1)
    """
    if isinstance(model, str | os.PathLike):
        model = importlib.import_module("fasttext").load_model(os.fspath(model))
    if not is_instance(model, "fasttext.FastText", "_FastText"):
        raise TypeError(f"model must be a fastText model or its file, not {type(model).__name__}")
    arguments = model.f.getArgs()
    kind, loss = arguments.model.name, arguments.loss.name
    if (kind, loss) != ("supervised", "hs"):
        raise ValueError(f"model must be supervised with loss='hs', not {kind} with loss={loss!r}")
    if model.is_quantized() and arguments.qout:
        raise ValueError("model was quantized with qout=True, which hides its output weights")
    # The file holds no tree; fastText rebuilds it from the counts, as this does.
    tree = CodeTree.huffman(model.get_labels(include_freq=True, on_unicode_error="replace")[1])
    # get_output_matrix() refuses every quantized model, even if only its input is quantized.
    return TreeModel(tree, np.array(model.f.getOutputMatrix())[: tree.num_nodes])
