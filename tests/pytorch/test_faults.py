"""The PyTorch modules, on odd shapes, strides and choices of what to differentiate."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqkern as sk
from reference import trees as reference
from support import assert_close, optional, seeds

torch = optional("torch")
sktorch = optional("seqkern.torch")

sizes = st.integers(0, 3)
# For tests that make many calls per example.
fewer = settings(max_examples=max(1, settings().max_examples // 2))


def strided(rng, shape):
    return torch.tensor(rng.standard_normal((*shape, 2)))[..., 0]


def assert_same_gradients(got, expected, inputs):
    torch.testing.assert_close(got, expected)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    assert got.requires_grad == bool(wanted)
    if wanted:
        found = torch.autograd.grad(got.sin().sum(), wanted)
        needed = torch.autograd.grad(expected.sin().sum(), wanted, materialize_grads=True)
        torch.testing.assert_close([gradient.to_dense() for gradient in found], list(needed))


@given(seeds, st.integers(1, 3), sizes, st.booleans(), st.booleans(), st.integers(0, 11))
def test_the_gru_takes_and_refuses_what_pytorchs_does(rng, steps, batch, first, both, spoil):
    options = {"num_layers": 2, "batch_first": first, "bidirectional": both, "dtype": torch.float64}
    theirs, ours = torch.nn.GRU(3, 4, **options), sktorch.GRU(3, 4, **options)
    for name, parameter in theirs.named_parameters():
        setattr(ours, name, parameter.requires_grad_(bool(rng.integers(2))))
    shapes = [*((batch, steps) if first else (steps, batch)), 3, 2 + 2 * both, batch, 4]
    if spoil < len(shapes):
        shapes[spoil] += 1
    x, h0 = (strided(rng, s).requires_grad_(rng.random() < 0.5) for s in (shapes[:3], shapes[3:]))
    try:
        expected = theirs(x, h0)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            ours(x, h0)
        return
    results = (torch.cat([part.ravel() for part in each]) for each in (ours(x, h0), expected))
    assert_same_gradients(*results, [x, h0, *theirs.parameters()])


def reshaped(rng, tensor):
    """With an axis added, dropped, or of another size."""
    shape, axis = list(tensor.shape), rng.integers(tensor.dim())
    size = shape[axis]
    shape[axis : axis + 1] = [[], [size, 1], [size + 1], [abs(size - 1)]][rng.integers(4)]
    return strided(rng, shape)


@given(
    seeds,
    st.sampled_from(["unbatched", "padded", "packed"]),
    st.sampled_from(["x", "h0", "scalar h0", "x dtype"]),
    st.booleans(),
)
def test_every_form_of_input_is_refused_as_pytorch_refuses_it(rng, form, fault, first):
    theirs, ours = (kind(3, 4, batch_first=first).double() for kind in (torch.nn.GRU, sktorch.GRU))
    ours.load_state_dict(theirs.state_dict())
    x = strided(rng, (2, 2, 3) if form == "padded" else (3, 3))
    h0 = strided(rng, (1, 4) if form == "unbatched" else (1, 2, 4))
    other_type = [torch.float32, torch.int64, torch.complex128][rng.integers(3)]
    x, h0 = {
        "x": (reshaped(rng, x), h0),
        "h0": (x, reshaped(rng, h0)),
        "scalar h0": (x, h0.sum()),
        "x dtype": (x.to(other_type), h0),
    }[fault]
    if form == "packed":
        fits = x.shape[:1] == (3,)
        x = torch.nn.utils.rnn.PackedSequence(x, torch.tensor([2, 1]), torch.tensor([1, 0]))
        if h0.dim() == 3 and h0.shape[1] == 3:
            h0 = h0[:, :1]  # PyTorch ignores states to spare
        if not fits or fault in ("h0", "scalar h0"):
            # PyTorch does not check these.
            with pytest.raises((ValueError, RuntimeError, IndexError)):
                ours(x, h0)
            return
    try:
        expected = theirs(x, h0)
    except (ValueError, RuntimeError) as error:
        with pytest.raises(type(error)):
            ours(x, h0)
    else:
        torch.testing.assert_close(ours(x, h0), expected)


@fewer
@given(seeds, st.lists(sizes, min_size=1, max_size=4), st.booleans(), st.booleans(), st.data())
def test_a_ragged_batch_runs_as_its_sequences_do_or_is_refused(rng, lengths, first, both, data):
    options = {"batch_first": first, "bidirectional": both, "dtype": torch.float64}
    theirs, ours = torch.nn.GRU(3, 4, **options), sktorch.GRU(3, 4, **options)
    for name, parameter in theirs.named_parameters():
        setattr(ours, name, parameter)
    offsets = np.cumsum([0, *lengths])
    x, h0 = (
        strided(rng, s).requires_grad_() for s in [(offsets[-1], 3), (1 + both, len(lengths), 4)]
    )
    held = data.draw(st.sampled_from([list, np.uint8, torch.tensor, torch.IntTensor]))
    y, h = ours(x, h0, offsets=held(offsets.tolist()))
    runs = [
        theirs(rows, h0[:, i]) if len(rows) else (x.new_empty(0, y.shape[1]), h0[:, i])
        for i, rows in enumerate(x.split(lengths))
    ]
    expected = torch.cat([y for y, _ in runs]), torch.stack([h for _, h in runs], 1)
    results = (torch.cat([part.ravel() for part in each]) for each in ((y, h), expected))
    assert_same_gradients(*results, [x, h0, *theirs.parameters()])

    moved = offsets.copy()
    moved[rng.integers(len(moved))] = rng.choice([-1, len(x) + 1])
    for bad_x, bad_offsets, error, message in [
        (x, torch.tensor(moved), ValueError, "offsets"),
        (x, torch.tensor(offsets)[None], ValueError, "offsets"),
        (x, torch.tensor(offsets).float(), TypeError, "offsets"),
        (x[None], offsets, ValueError, r"input must have shape \(rows, 3\)"),
        (x.sum(1), offsets, ValueError, r"input must have shape \(rows, 3\)"),
        (x.float(), offsets, ValueError, "dtype"),
    ]:
        with pytest.raises(error, match=message):
            ours(bad_x, h0, offsets=bad_offsets)


@pytest.mark.parametrize("dropout", [0, 0.5])
@pytest.mark.parametrize("shape", [(3, 1, 4), (1, 1, 4), (2, 2, 4), (2, 1, 5), ()])
def test_a_ragged_batchs_h0_is_checked(dropout, shape):
    with pytest.raises(ValueError, match="h0 must have"):
        sktorch.GRU(3, 4, 2, dropout=dropout)(torch.ones(5, 3), torch.ones(shape), offsets=[0, 5])


@pytest.mark.parametrize("name", ["forward", "log_probs", "topk"])
@given(seeds, sizes, st.integers(2, 9), st.booleans(), st.tuples(*[st.booleans()] * 3))
def test_softmax_gradients_reach_whatever_wants_them(name, rng, count, classes, sparse, wants):
    tree = sk.CodeTree.huffman(rng.random(classes))
    module = sktorch.HierarchicalSoftmax(3, tree, sparse=sparse).double()
    x, labels = strided(rng, (count, 3)), rng.integers(0, classes, count)
    inputs = x, module.weight, module.bias
    for tensor, wanted in zip(inputs, wants, strict=True):
        tensor.requires_grad_(wanted)
    paths = tree.paths(range(classes))
    nodes, bits = (torch.tensor(np.array(t)) for t in (paths.path_table, paths.path_code))
    logits = (x @ module.weight.T + module.bias)[:, nodes] * (2 * bits - 1)
    scores = (torch.nn.functional.logsigmoid(logits) * (nodes >= 0)).sum(2)
    if name == "forward":
        results = module(x, labels), -scores[torch.arange(count), torch.tensor(labels)]
    elif name == "topk":
        results = module.topk(x, 2).log_probs, scores.topk(2).values
    else:
        results = module.log_probs(x), scores
    assert_same_gradients(*results, inputs)


@fewer
@given(seeds, sizes, st.integers(1, 6), st.booleans(), st.booleans(), st.data())
def test_the_softmax_matches_the_reference_or_refuses(rng, count, classes, biased, training, data):
    tree = sk.CodeTree.huffman(rng.random(classes))
    module = sktorch.HierarchicalSoftmax(3, tree, biased).requires_grad_(training)
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.int8]))
    x, labels = strided(rng, (count, 3)).to(dtype), torch.tensor(rng.integers(0, classes, count))
    arrays = [
        p if p is None else p.detach().double().numpy() for p in (x, module.weight, module.bias)
    ]
    scores, k = reference.log_probs(arrays[0], tree, *arrays[1:]), rng.integers(1, classes + 1)
    calls = [lambda x: module(x, labels), module.log_probs, lambda x: module.topk(x, k).log_probs]
    expected = -scores[range(count), labels.numpy()], scores, -np.sort(-scores)[:, :k]
    for call, wanted in zip(calls, expected, strict=True):
        got = call(x)
        assert (got.dtype, got.requires_grad) == (torch.float32, training)
        assert_close(got.detach().numpy(), wanted)
        for bad, error in [
            (x[:, :2], ValueError),
            (x.sum(), ValueError),
            (x.to(torch.complex64), TypeError),
            (arrays[0], TypeError),
        ]:
            with pytest.raises(error, match="x must"):
                call(bad)
    more, rows = [*labels.tolist(), 0], torch.ones(count + 1, 3)
    for call, error in [
        (lambda: module(x, more), ValueError),
        (lambda: module(rows, torch.tensor(more).float()), TypeError),
        (lambda: module(rows, [*more[:-1], rng.choice([-99, -1, classes])]), IndexError),
        (lambda: module.topk(x, rng.choice([-1, 0, classes + 1])), ValueError),
        (lambda: module.topk(x, 1.0), TypeError),
    ]:
        with pytest.raises(error):
            call()
