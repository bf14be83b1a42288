import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import expit

import seqkern as sk
from support import assert_close, optional, seeds

from_gensim, from_fasttext = sk.convert.from_gensim, sk.convert.from_fasttext
counts = st.lists(st.integers(1, 4) | st.integers(1, 200), min_size=1, max_size=20)


def zipf_words(rng, count):
    return [f"w{min(n, 40)}" for n in rng.zipf(1.3, count)]


def test_gensim(rng):
    models = optional("gensim.models")
    corpus = [zipf_words(rng, length) for length in rng.integers(1, 12, 200)]
    model = models.Word2Vec(corpus, vector_size=8, hs=1, negative=0, sg=1, min_count=1, workers=1)
    # Small enough that no logit reaches 6, where gensim's score skips a node.
    for array in (model.wv.vectors, model.syn1):
        array[:] = rng.uniform(-0.7, 0.7, array.shape)
    tree, weight = from_gensim(model)
    assert (tree.num_classes, len(weight)) == (len(model.wv), len(model.wv) - 1)
    assert not np.shares_memory(weight, model.syn1)

    words = model.wv.index_to_key
    pairs = list(zip(words, rng.permutation(words).tolist(), strict=True))
    log_probs = sk.hsoftmax.log_probs(model.wv.vectors, tree, weight)
    a, b = np.vectorize(model.wv.get_index)(pairs).T
    # Each word of a pair predicts the other. gensim's sigmoid table is off by up to 0.04 a node.
    expected = model.score(pairs, total_sentences=len(pairs))
    nodes = tree.paths(a).lengths + tree.paths(b).lengths
    assert (abs(log_probs[a, b] + log_probs[b, a] - expected) < 0.04 * nodes).all()


def test_gensim_with_added_words():
    model = optional("gensim.models").Word2Vec(vector_size=3, hs=1, negative=0, min_count=1)
    model.build_vocab([list("abacab")])
    model.build_vocab([list("dddde")], update=True)
    tree = from_gensim(model).tree
    assert tree.num_classes == 5
    model.wv.add_vectors(["<pad>", "<unk>"], np.zeros((2, 3)))
    assert from_gensim(model).tree == tree
    model.wv.allocate_vecattrs()
    model.wv.set_vecattr("<pad>", "count", 99)
    assert from_gensim(model).tree == tree
    model.wv.sort_by_descending_frequency()
    with pytest.raises(ValueError, match="'<pad>' among the trained words"):
        from_gensim(model)


@given(seeds, counts)
@example(np.random.default_rng(0), [5])
def test_gensim_with_any_vocabulary(rng, counts):
    model = optional("gensim.models").Word2Vec(vector_size=3, hs=1, negative=0, min_count=1)
    model.build_vocab_from_freq({f"w{i}": count for i, count in enumerate(counts)})
    model.syn1[:], x = rng.uniform(-1, 1, model.syn1.shape), rng.uniform(-1, 1, (1, 3))
    expected = []
    for word in model.wv.index_to_key:
        nodes, code = (np.array(model.wv.get_vecattr(word, k), int) for k in ("point", "code"))
        expected.append(expit((1 - 2 * code) * (model.syn1[nodes] @ x[0])).prod())
    assert_close(np.exp(sk.hsoftmax.log_probs(x, *from_gensim(model))), [expected])


def test_gensim_refusals():
    models = optional("gensim.models")
    options = {"sentences": [["a", "b", "c"]], "min_count": 1, "vector_size": 4}
    plain = models.Word2Vec(**options)
    for source, error, message in (
        (plain, ValueError, "hs=0"),
        (models.Word2Vec(hs=1, negative=0), ValueError, "no output weights"),
        (plain.wv, TypeError, "not KeyedVectors"),
        (models.FastText(**options, hs=1, negative=0, bucket=8), TypeError, "FastText"),
        ("word2vec.model", TypeError, "loaded"),
    ):
        with pytest.raises(error, match=message):
            from_gensim(source)


def random_fasttext(rng, path, labels, loss):
    path.write_text("".join(f"__label__{label} {label} text\n" for label in labels))
    options = {"dim": 8, "epoch": 0, "thread": 1, "verbose": 0}
    model = optional("fasttext").train_supervised(str(path), loss=loss, **options)
    matrices = model.get_input_matrix(), model.get_output_matrix()
    model.set_matrices(*(rng.uniform(-1, 1, matrix.shape) for matrix in matrices))
    return model


def assert_predicts_alike(source, model):
    texts = ["w1", "w2 text rare7", "rare1 w3 w3 w5 text"]
    x = np.array([model.get_sentence_vector(text) for text in texts])
    expected = np.zeros((len(texts), len(model.labels)))
    for row, names, values in zip(expected, *model.predict(texts, k=-1), strict=True):
        row[list(map(model.labels.index, names))] = values
    # fastText adds 1e-5 to each branch's probability.
    assert_close(np.exp(sk.hsoftmax.log_probs(x, *from_fasttext(source))), expected, 1e-4)


@pytest.fixture
def train(rng, tmp_path):
    # Quantizing needs 256 rows, of words and of labels. Many labels have equal counts.
    labels = zipf_words(rng, 300) + [f"rare{i}" for i in range(260)]
    return lambda loss: random_fasttext(rng, tmp_path / "train.txt", labels, loss)


@pytest.mark.parametrize("quantized", [False, True])
def test_fasttext(train, tmp_path, quantized):
    model, path = train("hs"), tmp_path / "model.bin"
    if quantized:
        model.quantize()
    model.save_model(str(path))
    model = optional("fasttext").load_model(str(path))
    for source in (model, path):
        assert_predicts_alike(source, model)


# fastText fills a table of 30 million entries for each model.
@settings(max_examples=max(1, settings().max_examples // 25))
@given(seeds, counts)
def test_fasttext_with_any_labels(tmp_path_factory, rng, counts):
    labels = rng.permutation([f"w{i}" for i, count in enumerate(counts) for _ in range(count)])
    model = random_fasttext(rng, tmp_path_factory.getbasetemp() / "labels.txt", labels, "hs")
    assert_predicts_alike(model, model)


def test_fasttext_refusals(train):
    with pytest.raises(ValueError, match="loss='softmax'"):
        from_fasttext(train("softmax"))
    model = train("hs")
    model.quantize(qout=True)
    with pytest.raises(ValueError, match="qout=True"):
        from_fasttext(model)
    with pytest.raises(TypeError, match="not dict"):
        from_fasttext({})
