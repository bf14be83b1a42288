"""What programs do with a layer. Each use takes a `Subject` and returns tensors to compare."""

import copy
import io
import pickle

from support import optional

torch = optional("torch")
forward_ad = torch.autograd.forward_ad
checkpoint = optional("torch.utils.checkpoint").checkpoint

USES = {}


def use(function):
    USES[function.__name__] = function
    return function


class Subject(torch.nn.Module):
    """Maps one float tensor of a given shape to one tensor, through the layer under test."""

    def __init__(self, layer, call, shape):
        super().__init__()
        self.layer, self.call, self.shape = layer, call, shape

    def forward(self, x):
        return self.call(self.layer, x)

    def input(self, seed=1):
        generator = torch.Generator().manual_seed(seed)
        dtype = next(self.parameters(), torch.zeros(1).double()).dtype
        return torch.randn(self.shape, generator=generator, dtype=dtype)

    def gradients(self, result, *more, **options):
        inputs = [*more, *self.parameters()]
        return torch.autograd.grad(result.sin().sum(), inputs, materialize_grads=True, **options)


class Tagged(torch.Tensor):
    pass


@use
def trained(model):
    x = model.input().requires_grad_()
    return (y := model(x)), model.gradients(y, x)


@use
def in_inference_mode(model):
    with torch.inference_mode():
        return model(model.input())


@use
def copied(model):
    return copy.deepcopy(model)(model.input()), pickle.loads(pickle.dumps(model))(model.input())


@use
def traced(model):
    with torch.no_grad():
        program = torch.jit.trace(model, model.input())
    return program(model.input(2))


@use
def exported(model):
    with torch.no_grad():
        program = torch.export.export(model, (model.input(),)).module()
    x = model.input(2).requires_grad_()
    return (y := program(x)), torch.autograd.grad(y.sin().sum(), x)


@use
def recorded_by_make_fx(model):
    make_fx = optional("torch.fx.experimental.proxy_tensor").make_fx
    return [
        make_fx(model, pre_dispatch=pre)(model.input())(model.input(2)) for pre in (False, True)
    ]


@use
def compiled(model):
    torch.compiler.reset()
    x = model.input().requires_grad_()
    return (y := torch.compile(model, backend="aot_eager")(x)), model.gradients(y, x)


@use
def functional_gradient(model):
    def loss(parameters, x):
        return torch.func.functional_call(model, parameters, x).sin().sum()

    return torch.func.grad(loss, (0, 1))(dict(model.named_parameters()), model.input())


@use
def called_on_other_parameters(model):
    halves = {name: parameter / 2 for name, parameter in model.named_parameters()}
    x = model.input().requires_grad_()
    y = torch.func.functional_call(model, halves, x)
    return y, model.gradients(y, x), model(x)


@use
def mapped(model):
    return torch.vmap(model)(torch.stack([model.input(1), model.input(2)]))


@use
def tangent_by_jvp(model):
    return torch.func.jvp(model, (model.input(),), (model.input(2),))


@use
def tangent_with_frozen_weights(model):
    with forward_ad.dual_level():
        y = model.requires_grad_(False)(forward_ad.make_dual(model.input(), model.input(2)))
        return tuple(forward_ad.unpack_dual(y))


@use
def gradient_penalty(model):
    x = model.input().requires_grad_()
    slopes = model.gradients(model(x), x, create_graph=True)
    return model.gradients(torch.cat([slope.ravel() for slope in slopes]), x)


@use
def second_derivative_through_two_calls(model):
    """The second call's input depends on the weights that it shares with the first."""
    x = model.input().requires_grad_()
    slopes = model.gradients(model(x * model(x).mean()), x, create_graph=True)
    return slopes, model.gradients(slopes[-1], x)


@use
def batched_gradients(model):
    return torch.autograd.functional.jacobian(lambda x: model(x)[:3], model.input(), vectorize=True)


@use
def gradient_that_is_a_lazy_zero(model):
    x = model.input().requires_grad_()
    y = model(x)
    return torch.autograd.grad(y, x, torch._efficientzerotensor(y.shape, dtype=y.dtype))


@use
def backward_twice(model):
    x = model.input().requires_grad_()
    y = model(x)
    return model.gradients(y, x, retain_graph=True), model.gradients(2 * y, x)


@use
def checkpointed(model):
    found = []
    for reentrant in (False, True):
        x = model.input().requires_grad_()
        checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
        found += [x.grad, *(parameter.grad.clone() for parameter in model.parameters())]
    return found


@use
def offloaded(model):
    """The hooks hand back tensors in other memory, with other strides."""
    x = model.input().requires_grad_()
    pack = lambda tensor: torch.stack([tensor.detach()] * 2, -1)  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda both: both[..., 0]):
        y = model(x)
    return model.gradients(y, x)


@use
def input_resized_after_a_call(model):
    x = model.input()
    with torch.no_grad():
        model(x)
    x.untyped_storage().resize_(2 * x.untyped_storage().size())
    return model(x)


@use
def weights_resized_after_a_call(model):
    model(model.input())
    for weight in model.parameters():
        weight.untyped_storage().resize_(2 * weight.untyped_storage().size())
    return model(model.input())


@use
def memory_moved_before_backward(model):
    x = model.input().requires_grad_()
    y = model(x)
    x.share_memory_()
    model.share_memory()
    return model.gradients(y, x)


@use
def lazily_negated_input(model):
    return model(torch.complex(model.input(), model.input(2)).conj().imag)


@use
def tensor_subclass(model):
    y = model(model.input().as_subclass(Tagged))
    assert type(y) is Tagged
    return y.as_subclass(torch.Tensor)


@use
def on_another_device(model):
    y = model.to("meta")(model.input().to("meta"))
    assert y.is_meta
    return torch.tensor(y.shape)


@use
def with_another_default_device(model):
    x = model.input()
    with torch.device("meta"):
        return model(x)


def through_onnx(model, *examples, **options):
    """A session for a model exported by tracing."""
    file, names = io.BytesIO(), [f"input{i}" for i in range(len(examples))]
    optional("onnx")
    with torch.no_grad():
        torch.onnx.export(model.eval(), examples, file, dynamo=False, input_names=names, **options)
    session = optional("onnxruntime").InferenceSession(file.getvalue())

    def run(*inputs):
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run
