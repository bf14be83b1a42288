"""Seeded random graphs of the planned operators."""

import math

import numpy as np

from onnx_models import helper
from plans.planning import model_of

SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 20, 33, 48]
MOST_NUMBERS = 6000
UNARY = ["Tanh", "Sigmoid", "Relu", "LeakyRelu", "Abs", "Neg", "Erf", "Softplus", "Elu"]
UNARY += ["HardSigmoid", "Softsign", "Sin", "Cos"]


class Graph:
    """Grows a node at a time. NumPy's own shape rules say what each node gives."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.stored, self.shapes, self.feeds = [], {}, {}, {}
        for name in "abc"[: self.rng.integers(1, 4)]:
            shape = self.rng.choice(SIZES, self.rng.integers(1, 5))
            while shape.prod() > MOST_NUMBERS // 3:
                shape[shape.argmax()] //= 2
            self.feeds[name] = self.noise(shape.tolist())
            self.shapes[name] = tuple(shape.tolist())
        for _ in range(self.rng.integers(2, 16)):
            x = list(self.shapes)[-1] if self.rng.random() < 0.6 else self.one_of(list(self.shapes))
            if math.prod(self.shapes[x]) <= MOST_NUMBERS:
                self.one_of(GROWERS)(self, x, self.shapes[x])
        self.add("Identity", [list(self.shapes)[-1]], ())

    def model(self):
        read = {name for node in self.nodes for name in node.input}
        made = [name for node in self.nodes for name in node.output if name in self.shapes]
        outputs = [name for name in made if name not in read or self.rng.random() < 0.1]
        return model_of(self.nodes, self.feeds, outputs, self.stored)

    def noise(self, shape, scale=1):
        return np.asarray(self.rng.standard_normal(shape) * scale, np.float32)

    def one_of(self, items):
        return items[self.rng.integers(len(items))]

    def below(self, stop):
        return int(self.rng.integers(stop))

    def add(self, operator, inputs, shape, **attributes):
        names = []
        for each in inputs:
            if not isinstance(each, str):
                self.stored[name := f"w{len(self.stored)}"] = np.asarray(each)
            names.append(each if isinstance(each, str) else name)
        self.shapes[result := f"v{len(self.nodes)}"] = tuple(map(int, shape))
        self.nodes.append(helper.make_node(operator, names, [result], **attributes))
        return result

    def like(self, shape):
        """A stored or computed tensor that broadcasts to that shape."""
        shape = [size if self.rng.random() < 0.7 else 1 for size in shape][self.below(2) :]
        if self.rng.random() < 0.4:
            return self.noise(shape)
        return self.exactly(shape)

    def exactly(self, shape):
        if same := [name for name, own in self.shapes.items() if own == tuple(shape)]:
            return self.one_of(same)
        source = self.one_of(list(self.shapes))
        size = math.prod(self.shapes[source])
        flat = self.add("Reshape", [source, [-1]], [size])
        count = math.prod(shape)
        indices = (self.below(size) + np.arange(count) * self.one_of([1, 1, 2, 7])) % size
        return self.add("Gather", [flat, indices.reshape(shape)], shape)


def unary(g, x, shape):
    g.add(g.one_of(UNARY), [x], shape)


def binary(g, x, shape):
    operands = [x, g.like(shape)][:: g.one_of([1, -1])]
    g.add(g.one_of(["Add", "Sub", "Mul", "Max", "Min"]), operands, shape)


def through_positive(g, x, shape):
    positive = g.add("Add", [g.add("Abs", [x], shape), np.float32(0.5)], shape)
    operator = g.one_of(["Log", "Sqrt", "Reciprocal", "Div", "Pow"])
    exponent = np.float32(g.one_of([2, 0.3, -0.5, -2]))
    operands = {"Div": [g.like(shape), positive], "Pow": [positive, exponent]}
    g.add("Tanh", [g.add(operator, operands.get(operator, [positive]), shape)], shape)


def where(g, x, shape):
    """The condition reads an input, so that rounding cannot turn it."""
    size = (given := g.feeds["a"]).size
    flat = g.add("Reshape", ["a", [-1]], [size])
    source = g.add("Gather", [flat, g.rng.integers(given.size, size=shape)], shape)
    condition = g.add(g.one_of(["Less", "GreaterOrEqual"]), [source, np.float32(0)], shape)
    del g.shapes[condition]
    g.add("Where", [condition, x, g.like(shape)], shape)


def transpose(g, x, shape):
    if shape:
        order = g.rng.permutation(len(shape))
        g.add("Transpose", [x], np.take(shape, order), perm=order.tolist())


def reshape(g, x, shape):
    size = math.prod(shape)
    first = g.one_of([each for each in range(1, 50) if size % each == 0])
    new = g.one_of(
        [[first, size // first], [1, size // first, first], [1, 1, first, size // first]]
    )
    g.add("Reshape", [x, new], new)


def cut(g, x, shape):
    if shape:
        axis, step = g.below(len(shape)), g.one_of([1, 1, 1, 2, -1, -3])
        low = g.below(shape[axis])
        high = low + 1 + g.below(shape[axis] - low)
        start, end = (low, high) if step > 0 else (high - 1, low - 1 - shape[axis])
        new = np.empty(shape)[*[slice(None)] * axis, start:end:step].shape
        g.add("Slice", [x, [start], [end], [axis], [step]], new)


def concat(g, x, shape):
    if shape:
        axis, other = g.below(len(shape)), list(shape)
        other[axis] = g.one_of([1, 3, shape[axis]])
        part = g.noise(other) if g.below(4) == 0 else g.exactly(other)
        other[axis] += shape[axis]
        g.add("Concat", [x, part][:: g.one_of([1, -1])], other, axis=axis)


def pad(g, x, shape):
    if shape:
        pads = g.rng.integers(3, size=(2, len(shape))).clip(max=np.array(shape) - 1)
        inputs = [x, pads.ravel(), np.float32(g.one_of([0, 1.5]))]
        g.add("Pad", inputs, shape + pads.sum(0), mode=g.one_of(["constant", "edge", "reflect"]))


def reduction(g, x, shape):
    if shape:
        axes = sorted({g.below(len(shape)) for _ in range(1 + g.below(3))})
        new = [1 if axis in axes else size for axis, size in enumerate(shape)]
        operator = g.one_of(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceLogSumExp"])
        result = g.add(operator, [x], new, axes=axes)
        if g.below(2):
            g.add("Sub", [x, result], shape)


def normalise(g, x, shape):
    if shape and g.below(2):
        g.add(g.one_of(["Softmax", "LogSoftmax"]), [x], shape, axis=g.below(len(shape)))
    elif shape:
        own = shape[(axis := g.below(len(shape))) :]
        g.add("LayerNormalization", [x, g.noise(own), g.noise(own)], shape, axis=axis, epsilon=0.1)


def product(g, x, shape):
    if len(shape) > 1:
        batch = g.one_of([(), (), shape[:-2]])
        own = [*batch, shape[-1], g.one_of([*SIZES, 130])]
        if g.below(4) == 0 and math.prod(shape) * own[-1] < 50_000:
            w = g.add("Mul", [g.exactly(own), np.float32(shape[-1] ** -0.5)], own)
        else:
            w = g.noise(own, shape[-1] ** -0.5)
        y = g.add("MatMul", [x, w], new := [*shape[:-1], own[-1]])
        if g.below(2):
            g.add("Add", [y, g.noise(own[-1])], new)
        elif g.below(2):  # the same weights again, on an input that may be this one's result
            g.add("MatMul", [g.exactly(shape), w], new)


def windows(g, x, shape):
    if len(shape) not in (3, 4):
        return
    rank, channels, sizes = len(shape) - 2, shape[1], np.array(shape[2:])
    kernel, strides, dilations = g.rng.integers(1, [[5], [4], [3]], (3, rank))
    operator = g.one_of(["Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool"])
    dilations = np.ones(rank, int) if "Pool" in operator else dilations
    pads, span = g.rng.integers(kernel, size=(2, rank)), (kernel - 1) * dilations + 1
    if operator == "ConvTranspose":
        new = (sizes - 1) * strides + span - pads.sum(0)
    else:
        new = (sizes + pads.sum(0) - span) // strides + 1
    if new.min() < 1 or shape[0] * new.prod() > 400:
        return
    settings = {"strides": strides.tolist(), "pads": pads.ravel().tolist()}
    if "Pool" in operator:
        settings |= {"count_include_pad": g.below(2)} if operator == "AveragePool" else {}
        g.add(operator, [x], [*shape[:2], *new], kernel_shape=kernel.tolist(), **settings)
        return
    groups = g.one_of([each for each in (1, 1, 2, 4, channels) if channels % each == 0])
    each = g.one_of([1, 2, 4] if groups > 4 else [1, 2, 4, 5, 8, 16, 24])
    filters = [groups * each, channels // groups] if operator == "Conv" else [channels, each]
    w = g.noise([*filters, *kernel], (channels // groups * kernel.prod()) ** -0.5)
    inputs = [x, w, g.noise(groups * each)][: 2 + g.below(2)]
    settings |= {"group": groups, "dilations": dilations.tolist()}
    g.add(operator, inputs, [shape[0], groups * each, *new], **settings)


def recurrent(g, x, shape):
    if len(shape) != 3 or shape[0] * shape[1] > 200:
        return
    operator, hidden = g.one_of(["GRU", "LSTM"]), g.one_of([1, 3, 4, 8, 16, 20, 40])
    direction = g.one_of(["forward", "reverse", "bidirectional"])
    count, rows = 1 + (direction == "bidirectional"), hidden * (3 if operator == "GRU" else 4)
    w, r = (g.noise([count, rows, n], n**-0.5) for n in (shape[2], hidden))
    lengths = g.rng.integers(shape[0] + 1, size=shape[1]).astype(np.int32).clip(1)
    state = [count, shape[1], hidden]
    optional = [g.noise([count, 2 * rows]), lengths, g.add("Tanh", [g.exactly(state)], state)]
    if operator == "LSTM":
        optional += [g.noise(state), g.noise([count, 3 * hidden], 0.3)]
    settings = {"linear_before_reset": g.below(2)} if operator == "GRU" else {}
    inputs = [x, w, r, *(each if g.below(2) else "" for each in optional)]
    y = g.add(
        operator, inputs, [shape[0], *state], hidden_size=hidden, direction=direction, **settings
    )
    for i in range(1 + (operator == "LSTM")):
        g.nodes[-1].output.append(f"{y}_{i}")
        g.shapes[f"{y}_{i}"] = tuple(state)


GROWERS = [
    *(unary, binary, binary, through_positive, where, transpose, transpose, reshape, reshape, cut),
    *(concat, pad, reduction, normalise, product, product, windows, windows, windows, recurrent),
    recurrent,
]
