import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqkern as sk
from reference.sequences import crf_by_brute_force
from seqkern._base.parallel import take_counts
from support import assert_close, assert_same, floats, optional, seeds, widths

crf = sk.crf


def draw(rng, lengths, count, dtype, scale=1):
    offsets = np.cumsum([0, *lengths])
    shapes = (offsets[-1], count), (count, count), count, count
    emissions, *model = ((scale * rng.normal(size=shape)).astype(dtype) for shape in shapes)
    return emissions, offsets, rng.integers(0, count, offsets[-1]), *model


def results(emissions, offsets, tags, *model, grad=None):
    loss, backward = crf.vjp(emissions, offsets, tags, *model)
    assert_same(crf.loss(emissions, offsets, tags, *model), loss)
    return crf.decode(emissions, offsets, *model)._asdict() | {
        "loss": loss,
        "marginals": crf.marginals(emissions, offsets, *model),
        "gradients": backward(grad),
    }


def assert_matches(got, expected, tolerance=None):
    assert got["tags"].tolist() == expected["tags"].tolist()
    for name in ("scores", "loss", "marginals"):
        assert_close(got[name], expected[name], tolerance)
    for ours, theirs in zip(got["gradients"], expected["gradients"], strict=True):
        assert_close(ours, theirs, tolerance)


@settings(max_examples=3 * settings().max_examples)
@given(
    seeds,
    st.lists(st.integers(0, 5), max_size=5),
    st.integers(1, 5),
    floats,
    st.lists(st.sampled_from([1, 1, 30, 300, 10**4, 10**7]), min_size=4, max_size=4),
    st.sampled_from([None, -np.inf, -1e4]),
)
def test_against_all_paths(rng, lengths, count, dtype, scales, forbidden):
    emissions, offsets, tags, *model = draw(rng, lengths, count, dtype)
    for scores, scale in zip([emissions, *model], scales, strict=True):
        scores *= scale
        if forbidden:
            scores[..., 1:][rng.random(scores[..., 1:].shape) < 0.5] = forbidden  # tag 0 stays open
    grad = rng.normal(size=len(lengths)).astype(dtype)
    got = results(emissions, offsets, tags, *model, grad=grad)
    expected = crf_by_brute_force(emissions, offsets, tags, *model, grad)
    assert_matches(got, expected, 2e-5 if dtype == np.float32 else 1e-13 * max(10, *scales))


@given(seeds, st.lists(st.integers(0, 5), max_size=5), st.integers(1, 4), floats)
def test_ties_go_to_the_lower_tag(rng, lengths, count, dtype):
    emissions, offsets, tags, *model = draw(rng, lengths, count, dtype, 0.6)
    emissions, model = emissions.round(), [scores.round() for scores in model]
    expected = crf_by_brute_force(emissions, offsets, tags, *model, 1)
    assert_same(crf.decode(emissions, offsets, *model).tags, expected["tags"])


def with_pytorch_crf(emissions, offsets, tags, *model, grad):
    torch = optional("torch")
    layer = optional("torchcrf").CRF(emissions.shape[1], batch_first=True).double()
    parameters = layer.transitions, layer.start_transitions, layer.end_transitions
    for parameter, scores in zip(parameters, model, strict=True):
        parameter.data = torch.tensor(scores, dtype=torch.float64)
    padded = torch.tensor(sk.pad(emissions, offsets), dtype=torch.float64, requires_grad=True)
    mask = torch.tensor(sk.pad(np.ones(len(tags), bool), offsets))
    loss = -layer(padded, torch.tensor(sk.pad(tags, offsets)), mask, reduction="none")
    loss.backward(torch.tensor(grad, dtype=torch.float64))
    gradients = [padded.grad[mask], *(parameter.grad for parameter in parameters)]
    return np.concatenate(layer.decode(padded, mask)), loss.detach(), gradients


@pytest.mark.parametrize("scale", [1, 40, 2000])
@pytest.mark.parametrize("count", [2, 9, 16, 17, 41, 57, 83])
def test_against_pytorch_crf(rng, count, scale):
    case, grad = draw(rng, [1, 66, 2, 17], count, np.float32, scale), rng.normal(size=4)
    tags, loss, gradients = with_pytorch_crf(*case, grad=grad)
    for dtype, tolerance in ((np.float32, 2e-5), (np.float64, 1e-12 * scale)):
        got = results(*case[:3], *(scores.astype(dtype) for scores in case[3:]), grad=grad)
        assert got["tags"].tolist() == tags.tolist()
        assert_close(got["loss"], loss)
        for ours, theirs in zip(got["gradients"], gradients, strict=True):
            assert ours.dtype == dtype
            assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("gap", [20, 60, 80, 100, 450, 700, 800, 10**6])
@pytest.mark.parametrize("length", [3, 200])
def test_a_path_that_falls_far_behind_can_still_win(dtype, gap, length):
    """No move changes the tag, so there are two paths. Tag 1 ends 1 ahead."""
    emissions, stay = np.zeros((length, 2), dtype), np.array([[0, -np.inf], [-np.inf, 0]], dtype)
    emissions[0, 0], emissions[-1, 1] = gap, gap + 1
    got = results(emissions, [0, length], np.ones(length, int), stay)
    assert (got["tags"] == 1).all()
    assert_close(got["loss"], [np.log1p(np.exp(-1))], max(1e-15 * gap, 50 * np.finfo(dtype).eps))
    assert_close(got["marginals"][:, 0], np.full(length, 1 / (1 + np.e)))


@pytest.mark.parametrize("offset", [1e6, -1e9, np.finfo(np.float32).min])
def test_a_score_that_every_path_pays_changes_no_probability(rng, offset):
    emissions, offsets, tags, *_ = draw(rng, [4, 70], 5, np.float32)
    flat = np.zeros((5, 5), np.float32)
    got, expected = (results(emissions, offsets, tags, flat + x) for x in (offset, 0))
    for name in ("tags", "loss", "marginals"):
        assert_same(got[name], expected[name])


def test_float32_stays_accurate_along_a_long_sequence(rng):
    emissions, offsets, tags, *model = draw(rng, [100_000], 3, np.float32)
    emissions += 1000
    got = results(emissions, offsets, tags, *model)
    expected = results(emissions, offsets, tags, *(scores.astype(float) for scores in model))
    assert_matches(got, expected, 3e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [3, 20])
@pytest.mark.parametrize("row", [2, 70, 101])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_sequence_without_an_answer_spoils_no_other(rng, dtype, count, row, bad):
    emissions, offsets, tags, *model = draw(rng, [2, 100, 0, 3], count, dtype)
    clean = results(emissions, offsets, tags, *model)
    emissions[row, slice(None) if bad == -np.inf else -1] = bad
    got = results(emissions, offsets, tags, *model)
    clean["tags"][2:102], clean["scores"][1] = -1, -np.inf if bad == -np.inf else np.nan
    clean["loss"][1] = clean["marginals"][2:102] = clean["gradients"].emissions[2:102] = np.nan
    for scores in clean["gradients"][1:]:
        scores.fill(np.nan)
    np.testing.assert_equal(got, clean)


@pytest.mark.parametrize("which", range(3))
def test_a_nan_among_the_parameters_reaches_every_sequence(rng, which):
    emissions, offsets, tags, *model = draw(rng, [2, 0, 3], 4, np.float32)
    model[which].flat[1] = np.nan
    got = results(emissions, offsets, tags, *model)
    assert (got["tags"] == -1).all() and np.isnan(got["gradients"].transitions).all()
    np.testing.assert_equal(got["loss"], [np.nan, 0, np.nan])


def test_forbidden_moves_can_leave_no_path():
    got = results(np.zeros((3, 2)), [0, 1, 3], [0, 0, 1], np.full((2, 2), -np.inf))
    assert got["tags"].tolist() == [0, -1, -1] and got["scores"].tolist() == [0, -np.inf]
    assert_close(got["loss"], [np.log(2), np.nan])


@settings(max_examples=settings().max_examples // 5)
@given(seeds, widths, floats)
def test_bits_depend_on_neither_the_threads_nor_the_batch(rng, count, dtype):
    case = draw(rng, [*rng.integers(0, 30, 20_000 // (20 + count)), 150], count, dtype)
    emissions, offsets, tags, *model = case
    emissions[offsets[3] : offsets[5]] *= 500
    sk.set_num_threads(1)
    expected = results(*case)
    sk.set_num_threads(3)
    take_counts()
    np.testing.assert_equal(results(*case), expected)
    assert take_counts()["teams"]
    for i in (2, 3, len(offsets) - 2):
        rows = slice(*offsets[i : i + 2])
        alone = results(emissions[rows], [0, rows.stop - rows.start], tags[rows], *model)
        assert_same(alone["loss"][0], expected["loss"][i])
        assert_same(alone["gradients"].emissions, expected["gradients"].emissions[rows])


def test_backward_is_at_the_values_of_the_call(rng):
    case = draw(rng, [3, 4], 5, np.float32)
    expected = crf._loss_grad(0.5, *case)
    backward = crf.vjp(*case).backward
    for array in case:
        array.fill(77)
    backward().emissions.fill(0)
    np.testing.assert_equal(backward([0.5, 0.5]), expected)


def test_start_and_end_default_to_zeros(rng):
    *case, start, _ = draw(rng, [3, 4], 5, np.float64)
    got, expected = results(*case), results(*case, 0 * start, 0 * start)
    expected["gradients"] = expected["gradients"]._replace(start=None, end=None)
    np.testing.assert_equal(got, expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"emissions": np.zeros((1, 2, 3))}, ValueError, "unpad"),
        ({"transitions": np.zeros((5, 3))}, ValueError, r"\(tags, tags\)"),
        ({"start": [0, 0]}, ValueError, r"start must have shape \(3,\)"),
        ({"tags": [0, -100]}, IndexError, r"tags\[1\] = -100"),
        ({"tags": [0]}, ValueError, "tags has 1 entries"),
    ],
)
def test_mistakes_are_named(change, error, message):
    good = {"emissions": np.zeros((2, 3)), "tags": [0, 1], "transitions": np.zeros((3, 3))}
    with pytest.raises(error, match=message):
        crf.loss(offsets=[0, 2], **good | change)
