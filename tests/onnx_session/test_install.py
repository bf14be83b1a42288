"""install(), under programs that make ONNX Runtime's session themselves."""

import copy
import pickle

import numpy as np
import pytest

from onnx_models import gru, model, runtime, weights
from support import assert_close, optional, run_code

from .sessions import InferenceSession, assert_same_outputs, noise, run, usual_feeds

install = optional("seqkern.onnx").install


class Picklable(runtime.InferenceSession):
    def __init__(self, source, **options):
        super().__init__(source, **options)
        self.source = source

    def __getstate__(self):
        return {"source": self.source}

    def __setstate__(self, state):
        self.__init__(state["source"])


@pytest.fixture
def source(rng):
    return model([gru()], weights(rng)).SerializeToString()


def test_it_holds_inside_the_block_and_the_innermost_counts(rng, source):
    make = runtime.InferenceSession
    with install("int8"):
        with install():
            inner = make(source)
        outer, own = make(source), InferenceSession(source)
    plain = make(source)
    assert type(plain) is make and type(inner) is InferenceSession
    assert [each._seqkern_precision for each in (inner, outer, own)] == ["full", "int8", "full"]
    inner.set_providers(["CPUExecutionProvider"])
    assert inner.replaced == ["y"]
    assert_same_outputs(run(inner, feeds := usual_feeds(rng)), run(plain, feeds))


def test_without_a_block_it_stays(source):
    run_code(f"""
        from onnxruntime import InferenceSession
        import gc, seqkern.onnx
        seqkern.onnx.install()
        gc.collect()
        assert InferenceSession({source!r}).replaced == ["y"]
    """)


def test_a_wrong_precision_installs_nothing(source):
    with pytest.raises(ValueError, match="precision must be"):
        install("int4")
    assert not isinstance(runtime.InferenceSession(source), InferenceSession)


def test_a_subclass_keeps_its_own_methods_and_pickles(source):
    with install():
        session = Picklable(source)
        assert isinstance(session, Picklable) and session.replaced == ["y"]
        stored = pickle.dumps(session)
        assert pickle.loads(stored).replaced == copy.deepcopy(session).replaced == ["y"]
    assert type(session) is Picklable
    assert b"seqkern" not in stored and type(pickle.loads(stored)) is Picklable


def test_a_subclass_keeps_attributes_of_the_same_names(source):
    class Counting(runtime.InferenceSession):
        def __init__(self, source):
            self.replaced = False
            super().__init__(source)
            self.skipped = 0

    with install():
        session = Counting(source)
    session.set_providers(["CPUExecutionProvider"])
    assert (session.replaced, session.skipped) == (False, 0)
    assert list(session._seqkern_prepared.outcome.replaced) == ["y"]


def test_under_silero_vad(rng):
    torch, silero = optional("torch"), optional("silero_vad")
    frames = torch.from_numpy(noise(rng, 20, 512) / 9)
    with install():
        ours = silero.load_silero_vad(onnx=True)
    theirs = silero.load_silero_vad(onnx=True)
    assert ours.session.replaced
    got, expected = (torch.cat([vad(frame, 16000) for frame in frames]) for vad in (ours, theirs))
    assert_close(got.numpy(), expected.numpy(), 1e-4)


def test_under_faster_whispers_voice_detector(rng):
    vad = optional("faster_whisper.vad")
    audio = noise(rng, 20 * 512) / 9
    with install():
        ours = vad.get_vad_model.__wrapped__()
    assert ours.session.replaced
    assert_close(np.asarray(ours(audio)), vad.get_vad_model.__wrapped__()(audio), 1e-4)


def test_under_insightface_which_subclasses_the_session(rng, source, tmp_path):
    theirs = optional("insightface.model_zoo.model_zoo").PickableInferenceSession
    (path := tmp_path / "m.onnx").write_bytes(source)
    with install():
        session = pickle.loads(pickle.dumps(theirs(str(path), providers=["CPUExecutionProvider"])))
    assert isinstance(session, theirs) and session.replaced == ["y"]
    assert_same_outputs(run(session, feeds := usual_feeds(rng)), run(theirs(str(path)), feeds))
