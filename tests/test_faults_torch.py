"""The PyTorch modules, on odd shapes, strides and choices of what to differentiate."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from support import optional, seeds

torch = optional("torch")
sktorch = optional("seqkern.torch")

sizes = st.integers(0, 3)


def strided(rng, shape):
    return torch.tensor(rng.standard_normal((*shape, 2)))[..., 0]


def assert_same_gradients(got, expected, inputs):
    torch.testing.assert_close(got, expected)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    assert got.requires_grad == bool(wanted)
    if wanted:
        found = [torch.autograd.grad(result.sin().sum(), wanted) for result in (got, expected)]
        torch.testing.assert_close([gradient.to_dense() for gradient in found[0]], list(found[1]))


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
