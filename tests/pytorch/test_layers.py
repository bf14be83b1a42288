"""Pooling, the CRF and the hierarchical softmax, beside plain PyTorch on one sequence at a time."""

import itertools
import math

import numpy as np
import pytest

import seqkern as sk
from support import optional

from .test_drop_in import SLOW, assert_same
from .uses import USES, Subject, through_onnx

torch = optional("torch")
sktorch = optional("seqkern.torch")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore")

OFFSETS, INDEX, TAGS = [0, 2, 2, 5, 6], [5, 0, 0, 3, 1, 5], [2, 0, 1, 1, 0, 2]
TREE = sk.CodeTree.huffman([9, 1, 4, 2, 20])
LABELS = [[4, -100, 1], [0, 1, 3]]
SEEN = [3, 0, 1, 2, 4, 4], [0, 1, 1, 5, 6, 6, 6]


def by_sequence(rows):
    return rows.split(np.diff(OFFSETS).tolist())


def plain_pool(rows, reduce):
    return torch.stack([reduce(some) if len(some) else some.sum(0) for some in by_sequence(rows)])


def plain_crf(crf, x):
    def score(rows, path):
        moves = sum(crf.transitions[a, b] for a, b in itertools.pairwise(path))
        own = sum(row[tag] for row, tag in zip(rows, path, strict=True))
        return crf.start_transitions[path[0]] + moves + own + crf.end_transitions[path[-1]]

    def loss(rows, tags):
        paths = itertools.product(range(3), repeat=len(rows))
        return torch.stack([score(rows, path) for path in paths]).logsumexp(0) - score(rows, tags)

    tags = [TAGS[start:end] for start, end in itertools.pairwise(OFFSETS)]
    pairs = zip(by_sequence(x), tags, strict=True)
    return torch.stack([loss(rows, own) if own else rows.sum() for rows, own in pairs])


def plain_log_probs(head, x):
    paths = TREE.paths(range(5))
    nodes, bits = (torch.tensor(t, device=x.device) for t in (paths.path_table, paths.path_code))
    logits = (x @ head.weight.T + head.bias)[..., nodes] * (2 * bits - 1)
    return (nn.functional.logsigmoid(logits) * (nodes >= 0)).sum(-1)


def plain_loss(head, x):
    labels = torch.tensor(LABELS, device=x.device)
    return nn.functional.nll_loss(plain_log_probs(head, x).mT, labels, reduction="none")


def plain_topk(head, x):
    seen = torch.zeros(6, 5, dtype=torch.bool, device=x.device)
    seen[np.repeat(range(6), np.diff(SEEN[1])), SEEN[0]] = True
    return plain_log_probs(head, x).masked_fill(seen.view(2, 3, 5), -torch.inf).topk(2).values.exp()


def attend(layer, x):
    attention = sktorch.sequence_softmax(layer(x)[:, :1], OFFSETS)
    return sktorch.sequence_pool(x, OFFSETS, weights=attention)


def plain_attend(layer, x):
    attention = torch.cat([some.softmax(0) for some in by_sequence(layer(x)[:, :1])])
    return plain_pool(x * attention, lambda rows: rows.sum(0))


def linear():
    return nn.Linear(3, 3)


def head():
    return sktorch.HierarchicalSoftmax(3, TREE)


# The layer, the shape of x, our call and the plain one.
CASES = {
    "attention": (linear, (6, 3), attend, plain_attend),
    "mean": (
        linear,
        (6, 2, 3),
        lambda layer, x: sktorch.sequence_pool(layer(x), OFFSETS, "mean"),
        lambda layer, x: plain_pool(layer(x), lambda rows: rows.mean(0)),
    ),
    "max of a bag": (
        linear,
        (7, 3),
        lambda layer, x: sktorch.sequence_pool(layer(x), OFFSETS, "max", index=INDEX),
        lambda layer, x: plain_pool(layer(x)[INDEX], lambda rows: rows.amax(0)),
    ),
    "crf": (lambda: sktorch.CRF(3), (6, 3), lambda crf, x: crf(x, OFFSETS, TAGS), plain_crf),
    "loss": (head, (2, 3, 3), lambda head, x: head(x, LABELS), plain_loss),
    "log_probs": (head, (2, 3), lambda head, x: head.log_probs(x), plain_log_probs),
    "topk": (
        head,
        (2, 3, 3),
        lambda head, x: head.topk(x, 2, exclude=SEEN).log_probs.exp(),
        plain_topk,
    ),
}


def subjects(name):
    make, shape, *calls = CASES[name]
    for call in calls:
        torch.manual_seed(0)
        yield Subject(make().double(), call, shape)


@pytest.mark.parametrize("use", [use for use in USES if use not in {"copied", *SLOW}])
@pytest.mark.parametrize("name", CASES)
def test_each_use(name, use):
    assert_same(map(USES[use], subjects(name)))


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(next(subjects(name)) for name in CASES)

    def forward(self, x):
        inputs = [x[: math.prod(part.shape)].view(part.shape) for part in self.parts]
        return torch.cat([part(x).flatten() for part, x in zip(self.parts, inputs, strict=True)])


def test_an_exported_program_runs_and_trains():
    model = Subject(Everything(), nn.Module.__call__, (36,))
    x = model.input(2).requires_grad_()
    assert_same([USES["exported"](model), (y := model(x), model.gradients(y, x)[:1])])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.crf, self.head = sktorch.CRF(3), head()

    def pooled(self, x, offsets):
        weights = sktorch.sequence_softmax(x[:, 0], offsets)
        pools = [sktorch.sequence_pool(x, offsets, mode) for mode in ("mean", "max")]
        return sktorch.sequence_pool(x, offsets, weights=weights) + pools[0] * pools[1]

    def forward(self, x, offsets, tags):
        pooled, best = self.pooled(x, offsets), self.crf.decode(x, offsets)
        results = [self.crf(x, offsets, tags), *best, self.crf.marginals(x, offsets)]
        results += [self.head(x, tags), self.head.log_probs(pooled), *self.head.topk(pooled, 2)]
        return torch.cat([result.flatten() for result in results])


def batch(offsets):
    rows = offsets[-1]
    return torch.randn(rows, 3).requires_grad_(), torch.tensor(offsets), torch.arange(rows) % 3


@pytest.mark.parametrize("how", ["compile", "trace", "export"])
def test_a_captured_program_follows_other_offsets(how):
    model, graphs, example = Tagger(), [], batch([0, 2, 2, 2, 6, 7, 9, 11])
    if how == "compile":

        def record(graph, inputs):
            graphs.append(graph.code)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        torch.compiler.reset()
        program = torch.compile(model, backend=record, fullgraph=True, dynamic=True)
        program(*example)
        assert graphs[-1].count("= torch.ops.seqkern.") == 10
    elif how == "trace":
        program = torch.jit.trace(model, example)
    else:
        shapes = [{0: torch.export.Dim.DYNAMIC}] * 3
        program = torch.export.export(model, example, dynamic_shapes=shapes).module()
    x, *rest = batch([0, 1, 1, 7, 9, 10])
    results = [each(x, *rest) for each in (program, model)]
    assert_same([(y, torch.autograd.grad(y.sin().sum(), x)) for y in results], 1e-5)


def test_pooling_exports_to_onnx():
    model = Tagger()
    model.forward = model.pooled
    example, other = ([t.detach() for t in batch(o)[:2]] for o in ([0, 3, 7], [0, 1, 1, 7, 9]))
    program = through_onnx(model, *example, dynamic_axes={"input0": [0], "input1": [0]})
    assert_same([program(*other), model(*other)], 1e-5)


def handed_over(call):
    with torch.autograd.forward_ad.dual_level():
        return call()


both_ways = pytest.mark.parametrize(
    "way", [lambda call: call(), handed_over], ids=["ours", "torch"]
)


@both_ways
def test_a_tied_maximum_sends_its_gradient_to_the_first_row(way):
    values = torch.tensor([1, 3, 3, -torch.inf, -torch.inf, 1, torch.nan], requires_grad=True)
    pooled = way(lambda: sktorch.sequence_pool(values, [0, 3, 3, 5, 7], "max"))
    np.testing.assert_array_equal(pooled.detach(), [3, 0, -np.inf, np.nan])
    assert torch.autograd.grad(pooled.sum(), values)[0].tolist() == [0, 1, 0, 1, 0, 0, 1]


@both_ways
@pytest.mark.parametrize("offsets", [[0], [0, 0]])
def test_batches_with_no_rows(way, offsets):
    model, arguments = Tagger(), batch(offsets)
    result = way(lambda: model(*arguments))
    result.sum().backward()
    assert len(result) == 11 * (len(offsets) - 1)
    assert result.isfinite().all()


@both_ways
def test_the_crf_is_pytorch_crfs_with_forbidden_moves_too(way):
    theirs, ours = optional("torchcrf").CRF(3, batch_first=True).double(), sktorch.CRF(3).double()
    theirs.transitions.data[:, 2] = -1e4
    ours.load_state_dict(theirs.state_dict())
    ours.transitions.data[:, 2] = -torch.inf
    x, tags = torch.randn(2, 4, 3).double().requires_grad_(), torch.tensor([[2, 0, 1, 1]] * 2)
    mask = torch.arange(4) < torch.tensor([[2], [4]])
    losses = way(lambda: ours(x[mask], [0, 2, 6], tags[mask])), -theirs(x, tags, mask, "none")
    pairs = zip(losses, (ours, theirs), strict=True)
    assert_same((y, torch.autograd.grad(y.sum(), [x, *crf.parameters()])) for y, crf in pairs)
    best = way(lambda: ours.decode(x[mask], [0, 2, 6])).tags
    assert [part.tolist() for part in best.split([2, 4])] == theirs.decode(x, mask)


@pytest.mark.parametrize("how", ["eager", "compiled", "graph"])
def test_sparse_gradients(how):
    table, output = nn.Parameter(torch.randn(9, 3)), head()
    parameters = [table, *output.parameters()]

    def loss(sparse, table):
        output.sparse = sparse
        return output(sktorch.sequence_pool(table, OFFSETS, index=INDEX, sparse=sparse), [4] * 4)

    torch.compiler.reset()
    program = torch.compile(loss, backend="aot_eager") if how == "compiled" else loss
    found = torch.autograd.grad(program(True, table).sum(), parameters, create_graph=how == "graph")
    assert all(gradient.is_sparse for gradient in found)
    expected = torch.autograd.grad(loss(False, table).sum(), parameters)
    assert_same([[gradient.to_dense() for gradient in found], expected], 1e-6)


def test_types_follow_autocast():
    model, (x, offsets, tags) = Tagger(), batch(OFFSETS)
    with torch.autocast("cpu", torch.bfloat16):
        lower = nn.Linear(3, 3)(x)
        assert model.pooled(lower, offsets).dtype == torch.bfloat16
        losses = model.crf(lower, offsets, tags), model.head(lower, tags)
    assert_same(
        [losses, (model.crf(lower.float(), offsets, tags), model.head(lower.float(), tags))]
    )
    sum(loss.sum() for loss in losses).backward()
    assert x.grad.dtype == torch.float32


def test_arrays_that_are_refilled_before_backward():
    model, x = Tagger(), torch.randn(6, 3, requires_grad=True)
    offsets, tags = np.array(OFFSETS), np.array(TAGS)
    results = model(x, offsets, tags), model(x, OFFSETS, TAGS)
    offsets[1:-1], tags[:] = 1, 0
    assert_same(torch.autograd.grad(result.sum(), x) for result in results)


@both_ways
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: sktorch.sequence_pool(x, [0, 5]), (ValueError, RuntimeError), "offsets"),
        (lambda x: sktorch.sequence_pool(x, []), ValueError, "offsets"),
        (lambda x: sktorch.sequence_pool(x, torch.tensor([0.5, 6])), TypeError, "offsets"),
        (lambda x: sktorch.sequence_pool(x, [0, 6], "min"), ValueError, "mode"),
        (lambda x: sktorch.sequence_pool(x, [0, 6], "max", weights=x[:, 0]), ValueError, "weights"),
        (lambda x: sktorch.sequence_pool(x, [0, 6], weights=x[:1, 0]), ValueError, "weights"),
        (lambda x: sktorch.sequence_pool(x, [0, 1], index=[-1]), IndexError, "index"),
        (lambda x: sktorch.sequence_pool(x, [0, 6], sparse=True), ValueError, "index"),
        (lambda x: sktorch.sequence_pool(x.long(), [0, 6]), TypeError, "values"),
        (lambda x: sktorch.sequence_softmax(x.tolist(), [0, 6]), TypeError, "scores"),
        (lambda x: sktorch.sequence_softmax(x.sum(), [0, 6]), ValueError, "scores"),
        (lambda x: sktorch.CRF(3)(x[None], [0, 6], TAGS), ValueError, r"emissions\[mask\]"),
        (lambda x: sktorch.CRF(3)(x, [0, 6], TAGS[1:]), ValueError, "tags"),
        (lambda x: sktorch.CRF(3)(x, [0, 6], [-1] * 6), (IndexError, RuntimeError), "-1"),
        (
            lambda x: head()(x, [-100, 0, 0, 0, 0, -1]),
            (IndexError, RuntimeError),
            r"\[5\]|index -1",
        ),
        (
            lambda x: head()(x.view(2, 3, 3), [0] * 6),
            ValueError,
            r"labels must have shape \(2, 3\)",
        ),
        (lambda x: head().topk(x, exclude=[[1], [2]]), TypeError, "tuple"),
    ],
)
def test_wrong_arguments(way, call, error, message):
    with pytest.raises(error, match=message):
        way(lambda: call(torch.ones(6, 3)))


@both_ways
def test_ignored_rows_may_hold_anything(way):
    output = sktorch.HierarchicalSoftmax(3, TREE, ignore_index=0)
    x = torch.tensor([[torch.nan] * 3, [1, 2, 3]], requires_grad=True)
    losses = way(lambda: output(x, [0, 2]))
    assert losses[0] == 0
    pair = losses.sum(), output(x[1], 2)
    assert_same((torch.autograd.grad(y, [x, *output.parameters()]) for y in pair), 1e-6)


@both_ways
def test_places_that_exclusion_leaves_empty(way):
    labels, scores = way(lambda: head().topk(torch.ones(3), 2, exclude=([0, 1, 2, 4], [0, 4])))
    assert (labels.tolist(), scores[1].item()) == ([3, -1], -torch.inf)


def test_per_sample_gradients():
    output, x, labels = head(), torch.randn(4, 3), torch.tensor([0, 4, 1, -100])
    gradient = torch.func.grad(lambda p, *sample: torch.func.functional_call(output, p, sample))
    found = torch.vmap(gradient, (None, 0, 0))(dict(output.named_parameters()), x, labels)["weight"]
    expected = [
        torch.autograd.grad(y, output.weight, retain_graph=True)[0] for y in output(x, labels)
    ]
    assert_same([found, torch.stack(expected)], 1e-6)


def masked_crf():
    allowed = ~np.eye(3, dtype=bool)
    ends = torch.tensor([True, True, False])
    return sktorch.CRF(3, allowed=allowed, allowed_start=[False, True, True], allowed_end=ends)


def test_a_crfs_masks_leave_just_the_allowed_paths():
    crf, x = masked_crf().double(), torch.randn(3, 3).double()
    paths = [p for p in itertools.product(range(3), repeat=3) if 0 != p[0] != p[1] != p[2] != 2]
    scores = torch.stack([
        x[range(3), p].sum() + crf.transitions[p[:2], p[1:]].sum()
        + crf.start_transitions[p[0]] + crf.end_transitions[p[2]]
        for p in paths
    ])  # fmt: skip
    losses = torch.cat([crf(x, [0, 3], path) for path in paths]), -scores.log_softmax(0)
    assert_same(losses)
    assert_same(torch.autograd.grad(each[0], crf.parameters()) for each in losses)
    assert tuple(crf.decode(x, [0, 3]).tags.tolist()) == paths[scores.argmax()]
    assert crf.marginals(x, [0, 3])[0, 0] == 0
    assert crf(x, [0, 3], [1, 1, 0]) == torch.inf


def test_a_masked_crf_trains_under_weight_decay():
    crf = masked_crf()
    optimizer, losses = torch.optim.Adam(crf.parameters(), 0.1, weight_decay=1e-2), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(crf(torch.eye(3), [0, 3], [1, 2, 0]))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert all(weight.isfinite().all() for weight in crf.parameters())


def test_a_crf_adopts_stored_masks_and_keeps_the_others():
    masked, plain = masked_crf(), sktorch.CRF(3)
    masked.load_state_dict(plain.state_dict())
    assert len(plain.state_dict()) == 3
    plain.load_state_dict({name: value / 1 for name, value in masked.state_dict().items()})
    assert_same([dict(plain.named_buffers()), dict(masked_crf().named_buffers())])
    with pytest.raises(RuntimeError, match=r"allowed must have shape \(3, 3\)"):
        plain.load_state_dict(masked.state_dict() | {"allowed": torch.ones(2, 2)})


def test_a_crfs_masks_are_checked():
    with pytest.raises(TypeError, match="allowed must hold booleans"):
        sktorch.CRF(2, allowed=torch.zeros(2, 2))
    with pytest.raises(ValueError, match=r"allowed_end must have shape \(2,\), not \(3,\)"):
        sktorch.CRF(2, allowed_end=[True] * 3)


def test_scripting_says_what_does_work():
    for layer in (sktorch.CRF(3), head()):
        with pytest.raises(TypeError, match=r"torch\.jit\.trace, torch\.export and torch\.compile"):
            torch.jit.script(nn.Sequential(layer))
