import os
import subprocess
import sys

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import seqkern as sk
import text_classifier as example
from support import assert_close, optional, run_python

from .scripts import ASCII_LOCALE, EXAMPLES

SCRIPT = EXAMPLES / "text_classifier.py"
LINES = ["Wait for the event loop to run this coroutine", "", "Parse a MIME header — naïvely"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A narrow network, after a short training."""
    optional("torch")
    with pytest.MonkeyPatch.context() as patch, threadpool_limits(1):
        patch.setattr(example, "WIDTH", 32)
        samples, held_out = example.read_samples()
        network, words = example.train(samples, epochs=3)
    path = tmp_path_factory.mktemp("classifier") / "topics.npz"
    sk.save(path, example.convert(network, words))
    return network, path, held_out


def serve(path, text):
    command = [sys.executable, "-X", "importtime", SCRIPT, "serve", path]
    return subprocess.run(command, input=text, capture_output=True, env=os.environ | ASCII_LOCALE)


def test_the_saved_model_is_the_trained_one_and_has_learned(trained):
    network, path, held_out = trained
    classify, (texts, topics) = example.Classifier(sk.load(path)), zip(*held_out, strict=True)
    batch = example.token_ids(texts, classify.numbers)
    assert_close(classify.logits(*batch), network(*batch).detach().numpy(), 1e-4)
    assert np.mean(np.array(classify(texts)) == np.take(example.TOPICS, topics)) > 0.55


def test_serving_needs_no_pytorch_and_keeps_the_lines(trained):
    result = serve(trained[1], "\r\n".join(LINES).encode("utf-8-sig"))
    assert result.stdout.decode().splitlines() == ["asyncio", "", "email"]
    assert b" seqkern" in result.stderr
    assert b" torch" not in result.stderr


@pytest.mark.parametrize("encoding", ["utf-16-le", "cp1252"])
def test_other_encodings_are_named(trained, encoding):
    result = serve(trained[1], LINES[2].encode(encoding))
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"must be UTF-8" in result.stderr


def test_a_file_that_is_no_classifier(tmp_path):
    sk.save(tmp_path / "other.npz", {"layers": [1]})
    for name, message in [("other.npz", "is not a model"), ("missing.npz", "Cannot read")]:
        result = run_python(SCRIPT, "serve", tmp_path / name, check=False)
        assert message in result.stderr
        assert "Traceback" not in result.stderr
