"""One GRU encoder under three output layers. All share seqkern's GRU and optimiser."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

import seqkern as sk

from .next_item_data import Sequences

WIDTH = 64
BATCH = 32  # sequences
TOP = 20
ENCODER_RATE = 0.1  # higher ones are unstable under every output


class Output(Protocol):
    weight: np.ndarray
    bias: np.ndarray

    def gradients(self, states: np.ndarray, targets: np.ndarray) -> tuple[Any, Any, Any]:
        """Of the summed loss, for the states, `weight` and `bias`."""

    def losses(self, states: np.ndarray, targets: np.ndarray) -> np.ndarray: ...

    def best(self, states: np.ndarray) -> np.ndarray: ...


class TreeOutput:
    def __init__(self, tree: sk.CodeTree) -> None:
        self.tree, self.weight = tree, np.zeros((tree.num_nodes, WIDTH), np.float32)
        self.bias = np.zeros(tree.num_nodes, np.float32)

    def gradients(self, states: np.ndarray, targets: np.ndarray) -> tuple[Any, Any, Any]:
        paths = self.tree.paths(targets)
        return sk.hsoftmax.vjp(states, paths, self.weight, self.bias).backward(sparse=True)

    def losses(self, states: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return sk.hsoftmax.loss(states, self.tree.paths(targets), self.weight, self.bias)

    def best(self, states: np.ndarray) -> np.ndarray:
        return sk.hsoftmax.topk(states, self.tree, self.weight, self.bias, k=TOP).labels


class FullOutput:
    """It starts from the classes' frequencies, much as a tree of zero weights does."""

    def __init__(self, counts: np.ndarray) -> None:
        self.weight = np.zeros((len(counts), WIDTH), np.float32)
        self.bias = np.log((counts + 1) / (counts + 1).sum()).astype(np.float32)

    def logits(self, states: np.ndarray) -> torch.Tensor:
        return torch.nn.functional.linear(*map(torch.from_numpy, (states, self.weight, self.bias)))

    def gradients(self, states: np.ndarray, targets: np.ndarray) -> tuple[Any, Any, Any]:
        slopes = self.logits(states).softmax(1)
        slopes[np.arange(len(targets)), targets] -= 1
        x, weight = torch.from_numpy(states), torch.from_numpy(self.weight)
        return (slopes @ weight).numpy(), (slopes.T @ x).numpy(), slopes.sum(0).numpy()

    def losses(self, states: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return -self.logits(states).log_softmax(1).numpy()[np.arange(len(targets)), targets]

    def best(self, states: np.ndarray) -> np.ndarray:
        return self.logits(states).topk(TOP).indices.numpy()


class SampledOutput(FullOutput):
    """A batch shares its negatives, drawn by frequency, and logits are corrected for that."""

    def __init__(self, counts: np.ndarray, negatives: int, rng: np.random.Generator) -> None:
        super().__init__(counts)
        odds = (counts + 1) ** 0.75
        self.negatives, self.rng, self.ladder = negatives, rng, np.cumsum(odds / odds.sum())[:-1]
        self.log_expected = np.log(negatives * odds / odds.sum()).astype(np.float32)

    def gradients(self, states: np.ndarray, targets: np.ndarray) -> tuple[Any, Any, Any]:
        drawn = np.searchsorted(self.ladder, self.rng.random(self.negatives))
        rows, count = np.concatenate([targets, drawn]), len(targets)
        arrays = states, sk.gather(self.weight, rows), self.bias[rows] - self.log_expected[rows]
        x, weight, bias = leaves = [torch.from_numpy(a).requires_grad_() for a in arrays]
        right = (x * weight[:count]).sum(1) + bias[:count]
        wrong = torch.nn.functional.linear(x, weight[count:], bias[count:])
        wrong.detach().numpy()[targets[:, None] == drawn] = -np.inf
        loss = -torch.cat([right[:, None], wrong], 1).log_softmax(1)[:, 0].sum()
        grad_x, grad_weight, grad_bias = (g.numpy() for g in torch.autograd.grad(loss, leaves))
        return (
            grad_x,
            sk.gather_grad(grad_weight, rows, self.weight.shape, sparse=True),
            sk.gather_grad(grad_bias, rows, self.bias.shape, sparse=True),
        )


def batches(sequences: Sequences, size: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Each batch's ids, offsets and targets."""
    for first in range(0, len(sequences), size):
        batch = sequences[first : first + size]
        yield *sk.concat([s[:-1] for s in batch]), np.concatenate([s[1:] for s in batch])


class Model:
    def __init__(self, classes: int, output: Output, rate: float, rng: np.random.Generator) -> None:
        shapes = (3 * WIDTH, WIDTH), (3 * WIDTH, WIDTH), 3 * WIDTH, 3 * WIDTH
        self.recurrent = [np.float32(rng.uniform(-1, 1, shape) / WIDTH**0.5) for shape in shapes]
        self.embedding = rng.standard_normal((classes, WIDTH), np.float32) / 10
        self.output, self.rng = output, rng
        adagrad = partial(sk.optim.Adagrad, initial_accumulator_value=0.1)
        self.encoder_optimizer = adagrad([self.embedding, *self.recurrent], ENCODER_RATE)
        self.output_optimizer = adagrad([output.weight, output.bias], rate)
        self.training_seconds = self.optimizer_seconds = 0.0

    def learn(self, ids: np.ndarray, offsets: np.ndarray, targets: np.ndarray) -> None:
        x = sk.gather(self.embedding, ids)
        (states, _), backward = sk.GRU(*self.recurrent).vjp(x, offsets)
        grad_states, *grad_output = self.output.gradients(states, targets)
        grad_x, _, *grad_recurrent = backward(grad_states)
        grad_embedding = sk.gather_grad(grad_x, ids, self.embedding.shape, sparse=True)
        start = time.process_time()
        self.encoder_optimizer.step([grad_embedding, *grad_recurrent], max_norm=len(targets) / 2)
        self.output_optimizer.step(grad_output)
        self.optimizer_seconds += time.process_time() - start

    def train_on(self, sequences: Sequences) -> None:
        start = time.process_time()
        for batch in batches([sequences[i] for i in self.rng.permutation(len(sequences))], BATCH):
            self.learn(*batch)
        self.training_seconds += time.process_time() - start

    def states(self, sequences: Sequences, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each batch's states, and the classes that follow them."""
        gru = sk.GRU(*self.recurrent)
        for ids, offsets, targets in batches(sequences, size):
            yield gru(sk.gather(self.embedding, ids), offsets).y, targets

    def perplexity(self, sequences: Sequences) -> float:
        losses = [self.output.losses(*batch) for batch in self.states(sequences, 8)]
        return float(np.exp(np.concatenate(losses).mean(dtype=np.float64)))

    def recall(self, sequences: Sequences) -> float:
        hits = [(self.output.best(x) == y[:, None]).any(1) for x, y in self.states(sequences, 8)]
        return float(np.concatenate(hits).mean())
