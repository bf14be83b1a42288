"""A frozen layer follows its weights, and neither moves nor copies them."""

import copy
import gc
import io
import threading
import time
import tracemalloc

import numpy as np
import pytest

import seqkern as sk
from support import optional, run_code, served

from .test_drop_in import assert_same
from .test_freeze import WIDE, each_layer, halved, preparations, subject  # noqa: F401

torch = optional("torch")
sktorch = optional("seqkern.torch")
prune = optional("torch.nn.utils.prune")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore")


def first(model):
    return next(model.parameters())


def train(model):
    model.train().requires_grad_()
    model(model.input()).sum().backward()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)  # it counts no write
    model.eval()
    with torch.no_grad():
        model(model.input())
    optimizer.step()
    model.requires_grad_(False)


def train_one_column(model):
    weight = first(model)
    weight.grad = torch.zeros_like(weight)
    weight.grad[-1, 5] = 9
    torch.optim.SGD([weight], 1, fused=True).step()


def refill(model):
    weight, values = first(model), 2 * first(model)
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(values.nbytes)
    weight.untyped_storage().copy_(values.untyped_storage())


def from_vectors(model):
    vectors = torch.outer(torch.tensor([1, 0.5]), nn.utils.parameters_to_vector(model.parameters()))
    for vector in vectors:
        nn.utils.vector_to_parameters(vector, model.parameters())
        model(model.input())
    vectors[1, 5] += 9


def add_bias(model):
    if isinstance(model.layer, nn.Linear | nn.RNNCellBase):
        name = "bias" if isinstance(model.layer, nn.Linear) else "bias_hh"
        setattr(model.layer, name, nn.Parameter(torch.ones(len(first(model))), False))


CHANGES = {
    "load": lambda model: model.load_state_dict(halved(model)),
    "assign": lambda model: model.load_state_dict(halved(model), assign=True),
    "train": train,
    "train one number": train_one_column,
    "in place": lambda model: first(model)[1, 2].add_(9),
    "new data": lambda model: setattr(first(model), "data", first(model) * 2),
    "other strides": lambda model: setattr(
        p := first(model), "data", p.as_strided(p.shape, (1, len(p)))
    ),
    "swapped": lambda model: torch.utils.swap_tensors(
        first(model), nn.Parameter(2 * first(model), False)
    ),
    "refilled": refill,
    "from vectors": from_vectors,
    "last bias": lambda model: list(model.parameters())[-1][3:4].data.add_(9),
    "new bias": add_bias,
    "float64": lambda model: model.double(),
    "pruned": lambda model: prune.l1_unstructured(
        model.layer, next(model.layer.named_parameters())[0], 0.5
    ),
}
# Each gives the first weight's memory, which is then written with no count of versions.
VIEWS = {
    "data": lambda model: first(model).data,
    "data of a slice": lambda model: first(model)[:, :9].data,
    "dlpack of a view": lambda model: torch.from_dlpack(first(model).view_as(first(model))),
    "state dict": lambda model: next(iter(model.state_dict().values())).data,
    "numpy": lambda model: first(model).numpy(),
    "detached numpy": lambda model: first(model).detach().numpy(),
    "dlpack": lambda model: torch.from_dlpack(first(model)),
    "shared": lambda model: first(model.share_memory()).data,
}


def frozen_and_plain(name):
    model = subject(name, torch.float32, WIDE).requires_grad_(False)
    for each in (sktorch.freeze(model), model):
        each(each.input())
        yield each


@each_layer
@pytest.mark.parametrize("change", CHANGES)
def test_weights_are_never_stale(name, change):
    if change == "swapped" and name in ("GRU", "LSTM"):
        pytest.skip("PyTorch cannot swap the weights of its own")
    models = list(frozen_and_plain(name))
    for each in models:
        CHANGES[change](each)
    for _ in range(2):
        assert_same((each(each.input()) for each in models), 1e-4)


@each_layer
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("calls_between", [0, 2])
def test_one_number_written_through_any_view_shows(name, view, calls_between):
    def results():
        for model in frozen_and_plain(name):
            memory = VIEWS[view](model)
            for _ in range(calls_between):
                model(model.input())
            memory[-1, 5] += 9
            del memory
            yield model(model.input())

    assert_same(results(), 1e-4)


def loaded(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("view", VIEWS)
def test_the_weights_of_a_loaded_model_are_watched_too(view):
    layer, x = sktorch.freeze(loaded(nn.Linear(WIDE, WIDE)), inplace=True), torch.ones(WIDE)
    before = layer(x)
    VIEWS[view](layer)[3, 5] += 9
    assert_same([layer(x)[3], before[3] + 9], 1e-5)


def test_memory_that_numpy_owns_is_watched():
    layer, array, x = nn.Linear(WIDE, WIDE), np.zeros((WIDE, WIDE), "f"), torch.ones(WIDE)
    layer.weight = nn.Parameter(torch.from_numpy(array))
    before = [sktorch.freeze(layer, inplace=True)(x) for _ in range(3)][-1]
    array[3, 5] = 9
    assert_same([layer(x)[3], before[3] + 9], 1e-5)


def test_a_view_from_before_freezing_in_place_shows():
    layer, x = nn.Linear(WIDE, WIDE), torch.ones(WIDE)
    view = layer.weight.data
    before = sktorch.freeze(layer, inplace=True)(x)
    view[3, 5] += 9
    assert_same([layer(x)[3], before[3] + 9], 1e-5)


@pytest.mark.parametrize("inplace", [False, True])
def test_freezing_in_inference_mode(inplace):
    with torch.inference_mode():
        layer, x = sktorch.freeze(nn.Linear(WIDE, WIDE), inplace=inplace), torch.ones(WIDE)
        before = layer(x)
        layer.weight[3, 5] += 9
        assert_same([layer(x)[3], before[3] + 9], 1e-5)


def test_the_list_that_pytorchs_forward_reads_is_followed():
    def run(layer):
        layer._flat_weights = [2 * weight for weight in layer._flat_weights]
        return layer(torch.ones(2, 3))

    layer = nn.GRU(3, 4)
    fast = sktorch.accelerate(copy.deepcopy(layer)), sktorch.freeze(layer)
    assert_same([[*map(run, fast)], [run(layer)] * 2], 1e-5)


@each_layer
def test_reading_neither_moves_nor_prepares_weights(name, preparations):  # noqa: F811
    frozen = sktorch.freeze(subject(name, torch.float32, WIDE), "int8")
    addresses = [weight.data_ptr() for weight in frozen.parameters()]
    for read in [*VIEWS.values()][:-1]:
        read(frozen)
        frozen(frozen.input())
        frozen(frozen.input().requires_grad_()).sum().backward()
        copy.copy(frozen.layer)
    for key, weight in list(frozen.layer.named_parameters()):
        setattr(frozen.layer, key, nn.Parameter(weight, False))
    frozen(frozen.input())
    assert len(preparations) == 1
    frozen.load_state_dict(halved(frozen))
    frozen(frozen.input())
    assert [weight.data_ptr() for weight in frozen.parameters()] == addresses


def test_other_tensors_behave_as_before():
    frozen, weight = sktorch.freeze(nn.Linear(WIDE, WIDE)), nn.Parameter(torch.ones(3))
    assert type(frozen.weight) is nn.Parameter
    loss = weight.square().sum()
    weight.data.mul_(2)  # autograd must not see it
    loss.backward()
    weight.data = weight.grad
    assert np.array_equal(np.from_dlpack(weight.requires_grad_(False)), [4, 4, 4])
    program = torch.compile(lambda: weight.data + 1, backend="eager", fullgraph=True)
    assert_same([program(), weight + 1])
    assert weight.to_sparse().data.is_sparse
    assert_same([torch.func.grad(lambda x: (x * x.data).sum())(weight), weight])

    class Recording(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *_):
            return function

    assert weight.as_subclass(Recording).data in torch.overrides.get_testing_overrides()


@pytest.mark.parametrize("offset", [0, 8])
def test_freed_memory_is_refused(offset):
    frozen, x = sktorch.freeze(nn.Linear(WIDE, WIDE)), torch.ones(WIDE + offset)[offset:]
    x.untyped_storage().resize_(0)
    with pytest.raises((RuntimeError, ValueError), match=r"no memory|not allocated"):
        frozen(x)
    frozen.weight.untyped_storage().resize_(0)
    with pytest.raises((RuntimeError, ValueError), match=r"no memory|not allocated"):
        frozen(torch.ones(WIDE))


def copy_through_data(model, source):
    for weight, new in zip(model.parameters(), source.parameters(), strict=True):
        weight.data.copy_(new)


LOADS = {
    "copy": lambda model, source: model.load_state_dict(source.state_dict()),
    "assign": lambda model, source: model.load_state_dict(
        copy.deepcopy(source.state_dict()), assign=True
    ),
    "data": copy_through_data,
}


@pytest.mark.parametrize("load", [None, *LOADS])
@pytest.mark.parametrize("precision", ["full", "int8"])
def test_threads_predict_differentiate_and_load_at_once(load, precision):
    sk.set_num_threads(1)
    sources, x = [nn.LSTM(WIDE, WIDE) for _ in range(2)], torch.randn(4, 1, WIDE)
    frozen, errors, end = sktorch.freeze(sources[0], precision), [], time.monotonic() + 0.4
    expected = frozen(x)[0]

    def predict():
        assert load or torch.equal(frozen(x)[0], expected)
        frozen(x)

    def explain():
        try:
            frozen(x.clone().requires_grad_())[0].sum().backward()
        except RuntimeError as error:  # as with PyTorch's own layer
            assert load and "modified by an inplace operation" in str(error)

    def reload():
        sources.reverse()
        LOADS[load](frozen, sources[0])

    def repeat(call):
        try:
            while time.monotonic() < end:
                call()
        except Exception as error:
            errors.append(error)

    calls = [predict, predict, explain, explain, *[reload] * bool(load)]
    threads = [threading.Thread(target=repeat, args=[call]) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert errors == []
    assert torch.equal(frozen(x)[0], sktorch.freeze(sources[0], precision)(x)[0])


@pytest.mark.parametrize("precision", ["full", "int16", "int8"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRUCell, nn.Linear])
def test_only_the_prepared_format_takes_memory(kind, precision):
    added = {"full": 1, "int16": 0.5, "int8": 0.25}[served(precision)]
    layer, x = kind(512, 512), torch.randn(2, 512)
    sktorch.freeze(layer)(x)
    size = sum(weight.nbytes for weight in layer.parameters())
    gc.collect()
    tracemalloc.start()  # it sees seqkern's memory, and not PyTorch's
    sktorch.freeze(layer, precision, inplace=True)(x)
    kept = tracemalloc.get_traced_memory()[0]
    del layer
    left = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert added < kept / size < added + 0.04
    assert left / size < 0.02


@pytest.mark.parametrize(
    "name",
    [
        "_C._is_any_autocast_enabled",
        "_C._dispatch_tls_is_dispatch_key_included",
        "_C._functorch.is_legacy_batchedtensor",
    ],
)
def test_without_a_private_name_calls_go_to_pytorch(name):
    run_code(f"""
        import warnings, torch
        kept = torch.{name}
        del torch.{name}
        import seqkern.torch as st
        torch.{name} = kept  # PyTorch's own code needs it
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GRU(64, 64))
        x = torch.ones(3, 64)
        with warnings.catch_warnings(record=True) as said:
            frozen = st.freeze(model, "int8")
        assert "{name}" in str(said[0].message)
        assert torch.equal(frozen(x)[0], model(x)[0])
        assert st.CRF(3).decode(torch.eye(3), [0, 3]).tags.tolist() == [0, 1, 2]
        assert st.sequence_pool(x, [0, 3]).sum() == 192
    """)
