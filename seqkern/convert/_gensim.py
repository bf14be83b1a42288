"""Converts gensim's hierarchical softmax."""

from typing import Any

import numpy as np

from seqkern.code_tree import CodeTree
from seqkern.convert._shared import TreeModel, is_instance, listing


def from_gensim(model: Any) -> TreeModel:
    """Take the tree and output weights of a ``Word2Vec(hs=1)``.

    Parameters
    ----------
    model : gensim.models.Word2Vec

    Returns
    -------
    tree : CodeTree
        Class ``i`` is the word ``model.wv.index_to_key[i]``. Words that were added with
        ``add_vectors`` come after the last class, since the model cannot predict them.
    weight : (classes - 1, vector_size) ndarray
        A copy, for use without a bias.

    Examples
    --------
    >>> from gensim.models import Word2Vec
    >>> model = Word2Vec([["a", "b", "a", "c"]], vector_size=8, min_count=1, hs=1, negative=0)
    >>> tree, weight = sk.convert.from_gensim(model)
    >>> sk.hsoftmax.log_probs(model.wv[["a"]], tree, weight).shape
    (1, 3)
    """
    if not is_instance(model, "gensim.models", "Word2Vec"):
        raise TypeError(
            f"model must be a loaded gensim Word2Vec, not {type(model).__name__}; "
            "word vectors alone hold no tree"
        )
    if is_instance(model, "gensim.models", "FastText"):
        raise TypeError(
            "model is a gensim FastText, whose weights may belong to fastText's tree rather than "
            "to the one it holds; only Word2Vec is supported"
        )
    if not model.hs:
        raise ValueError(f"model has hs={model.hs}, so it has no tree; train it with hs=1")
    if not hasattr(model, "syn1"):
        raise ValueError("model has no output weights (syn1); build its vocabulary and train it")
    words, attributes = model.wv.index_to_key, model.wv.expandos
    # A word that was added to model.wv by hand has no entry here, or else the number 0.
    points = attributes["point"]
    count = sum(np.ndim(point) for point in points)  # of the words that have a path
    if strays := [words[i] for i in range(count) if not np.ndim(points[i])]:
        raise ValueError(
            f"model.wv has {listing(strays)} among the trained words, but they are not in the "
            "tree; convert the model before adding words or sorting them"
        )
    nodes = list(points[:count])
    # gensim's code 1 has probability sigmoid(-z), so it is our bit 0.
    bits = [np.equal(code, 0) for code in attributes["code"][:count]]
    tree = CodeTree.from_paths(nodes, bits)
    return TreeModel(tree, np.array(model.syn1[: tree.num_nodes]))
