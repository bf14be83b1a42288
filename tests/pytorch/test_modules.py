import copy
import gc
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqkern as sk
from support import optional, run_code

torch = optional("torch")
sktorch = optional("seqkern.torch")
rnn = torch.nn.utils.rnn

module_options = st.fixed_dictionaries(
    {
        "input_size": st.sampled_from([1, 5, 64]),
        "hidden_size": st.sampled_from([1, 7, 70]),
        "num_layers": st.integers(2, 3),
        "bias": st.booleans(),
        "batch_first": st.booleans(),
        "dropout": st.sampled_from([0, 0.4]),
        "bidirectional": st.booleans(),
    }
)


def twins(*sizes, cell="GRU", **options):
    modules = []
    for kind in (getattr(torch.nn, cell), getattr(sktorch, cell)):
        torch.manual_seed(0)
        modules.append(kind(*sizes, **options, dtype=torch.float64))
    return modules


def assert_all_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
@pytest.mark.parametrize("cell", ["GRU", "LSTM"])
@given(
    module_options,
    st.sampled_from(["padded", "unbatched", "packed", "sorted"]),
    st.lists(st.integers(1, 5), min_size=1, max_size=6),
    st.booleans(),
    st.booleans(),
)
def test_results_and_gradients_are_pytorchs(cell, options, form, lengths, with_h0, projected):
    results, pair = [], cell == "LSTM"
    if pair and projected:
        options["proj_size"] = options["hidden_size"] // 2
    for module in twins(cell=cell, **options):
        torch.manual_seed(1)
        shape = [max(lengths), len(lengths)][:: -1 if module.batch_first else 1]
        x = torch.randn(*shape, module.input_size, dtype=torch.float64, requires_grad=True)
        states = module.num_layers * (1 + module.bidirectional), len(lengths), module.hidden_size
        h0 = torch.randn(states, dtype=torch.float64, requires_grad=True)
        first = [h0[..., : module.proj_size or None], h0.cos()][: 1 + pair]
        first = [part[:, 0] for part in first] if form == "unbatched" else first
        arguments = [x, tuple(first) if pair else first[0]]
        if form == "unbatched":
            arguments[0] = x[0]
        elif form != "padded":
            used = sorted(lengths, reverse=True) if form == "sorted" else lengths
            arguments[0] = rnn.pack_padded_sequence(x, used, module.batch_first, form == "sorted")
        y, h = module(*arguments[: 1 + with_h0])
        rows = y.data if isinstance(y, rnn.PackedSequence) else y
        assert rows.is_contiguous() or module.batch_first
        inputs = [x, *module.parameters(), *[h0] * with_h0]
        last = torch.cat(h, -1) if pair else h
        gradients = torch.autograd.grad(rows.sin().sum() + last.cos().sum(), inputs)
        with torch.no_grad():
            results.append([y, h, gradients, module.eval()(*arguments)])
    assert_all_close(results[1], results[0])


def test_offsets_give_what_packing_gives():
    theirs, ours = twins(3, 4, bidirectional=True)
    x, h0 = torch.randn(9, 3).double(), torch.randn(2, 3, 4).double()
    packed, h = theirs(rnn.pack_sequence(x.split([2, 6, 1]), enforce_sorted=False), h0)
    got = ours(x, h0, offsets=torch.tensor([0, 2, 8, 9]))
    assert_all_close(got, (torch.cat(rnn.unpack_sequence(packed)), h))


def test_state_dicts_and_copies():
    theirs, ours = twins(3, 4, num_layers=2)
    ours.reset_parameters()
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(5, 2, 3).double()
    for module in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_all_close(module(x), theirs(x))
    theirs.reset_parameters()
    ours.load_state_dict(theirs.state_dict())
    assert_all_close(ours(x), theirs(x))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_computes_in_float32(dtype):
    ours = sktorch.GRU(3, 4).to(getattr(torch, dtype))
    x = torch.randn(5, 2, 3).to(getattr(torch, dtype))
    y = ours(x)[0]
    y.sum().backward()
    assert y.dtype == ours.weight_hh_l0.grad.dtype == x.dtype
    assert torch.equal(y, ours.float()(x.float())[0].to(x.dtype))


@pytest.mark.parametrize("update", ["sgd", "fused adam", "data"])
def test_training_gives_the_same_losses(update):
    histories = []
    for module in twins(3, 8, num_layers=2, dropout=0.2):
        parameters = list(module.parameters())
        adam = torch.optim.Adam(parameters, 0.02, fused=True)
        optimizer = adam if update == "fused adam" else torch.optim.SGD(parameters, 0.5)
        histories.append([])
        torch.manual_seed(1)
        for _ in range(15):
            x = torch.randn(6, 4, 3).double()
            loss = (module(x)[0][..., :3] - x.tanh()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            if update == "data":
                for parameter in parameters:
                    parameter.data -= 0.5 * parameter.grad
            else:
                optimizer.step()
            histories[-1].append(loss.item())
    assert_all_close(histories[1], histories[0])


def check_gradients(module, call, *inputs):
    names = [name for name, _ in module.named_parameters()]

    class Caller(torch.nn.Module):
        def forward(self, *arguments):
            return call(*arguments)

    caller = Caller()
    caller.inner = module.double()

    def function(*tensors):
        parameters = {f"inner.{name}": t for name, t in zip(names, tensors, strict=False)}
        return torch.func.functional_call(caller, parameters, tensors[len(names) :])

    tensors = [t.detach().double().requires_grad_() for t in (*module.parameters(), *inputs)]
    assert torch.autograd.gradcheck(function, tensors)


def test_gradcheck():
    gru = sktorch.GRU(2, 3, num_layers=2, bidirectional=True)
    x, h0 = torch.randn(5, 2), torch.randn(4, 3, 3)
    check_gradients(gru, lambda x, h0: gru(x, h0, offsets=[0, 3, 3, 5]), x, h0)
    for bias in (True, False):
        output = sktorch.HierarchicalSoftmax(2, sk.CodeTree.huffman([5, 1, 1, 3, 9]), bias)
        check_gradients(output, lambda x, m=output: m(x, torch.tensor([4, 0, 1, 1, 3])), x)
        check_gradients(output, output.log_probs, x)
        check_gradients(output, lambda x, m=output: m.topk(x, 2).log_probs, x)


def test_softmax_calls_agree_and_sparse_gradients_train():
    dense = sktorch.HierarchicalSoftmax(4, sk.CodeTree.balanced(50))
    sparse = copy.deepcopy(dense)
    sparse.sparse = True
    x, labels = torch.randn(6, 4), torch.tensor([0, 49, 3, 3, 20, 7])
    everything = dense.log_probs(x)
    torch.testing.assert_close(dense(x, labels), -everything[range(6), labels])
    torch.testing.assert_close(tuple(dense.topk(x, k=3)), tuple(everything.topk(3))[::-1])
    for module in (dense, sparse):
        module(x, labels).mean().backward()
        torch.optim.SGD(module.parameters(), 0.1).step()
    assert sparse.weight.grad.is_sparse
    assert sparse.bias.grad.is_sparse
    torch.testing.assert_close(sparse.state_dict(), dense.state_dict())
    torch.optim.SparseAdam(sparse.parameters()).step()


def test_a_saved_tensor_that_changes_in_place_is_refused():
    gru, output = sktorch.GRU(2, 3), sktorch.HierarchicalSoftmax(2, sk.CodeTree.balanced(3))
    x = torch.ones(1, 2)
    for result, changed in [(gru(x)[0], gru.weight_hh_l0), (output(x, [0]), x)]:
        changed.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_saved_gates_are_freed_by_backward():
    gru, x = sktorch.GRU(2, 64), torch.ones(2000, 2)
    tracemalloc.start()
    loss = gru(x)[1].sum()
    loss.backward(retain_graph=True)
    before = tracemalloc.get_traced_memory()[0]
    loss.backward()
    gc.collect()
    after = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert after < before - 2000 * 5 * 64 * 4 * 0.99


def test_cpu_tensors_are_arrays():
    x = torch.arange(6.0).reshape(3, 2)
    assert np.array_equal(sk.gather(x, torch.tensor([2, 0])), [[4, 5], [0, 1]])


@pytest.mark.parametrize("order", ["torch, seqkern", "seqkern, torch"])
def test_either_import_order_is_quiet_and_shares_threads(order):
    result = run_code(f"""
        import {order}, seqkern.torch, threadpoolctl
        torch.ones(10**6).exp()
        seqkern.torch.GRU(64, 128)(torch.ones(30, 40, 64))[0].sum().backward()
        torch.set_num_threads(1)
        pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "openmp"]
        assert len(pools) > 1 or not seqkern.info()["openmp"] or seqkern.get_num_threads() == 1
    """)
    assert result.stderr == ""


def test_seqkern_alone_does_not_import_torch():
    run_code("import sys, seqkern; assert 'torch' not in sys.modules")


def test_mixing_up_the_two_interfaces_names_the_argument():
    with pytest.raises(TypeError, match="pass offsets by name"):
        sktorch.GRU(2, 3)(torch.ones(4, 2), [0, 1, 4])
    with pytest.raises(TypeError, match=r"table cannot become an array: .*detach"):
        sk.GRU(np.ones((3, 2)), np.ones((3, 1))).with_embedding(torch.nn.Embedding(5, 2).weight)
