"""The language model example beside the same model in PyTorch, with an adaptive softmax."""

import timeit
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence

import seqkern as sk
from examples import language_model as example

from ..timing import Call, Table

EPOCHS = 4


class TorchModel(torch.nn.Module):
    def __init__(self, words: int, packed: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        width, self.packed = example.WIDTH, packed
        self.embedding = torch.nn.Embedding(words, width, sparse=True)
        torch.nn.init.normal_(self.embedding.weight, std=0.1)
        self.gru = torch.nn.GRU(width, width)
        self.output = torch.nn.AdaptiveLogSoftmaxWithLoss(width, words, [words // 20, words // 4])
        self.optimizer = torch.optim.Adagrad(
            self.parameters(), example.LEARNING_RATE, initial_accumulator_value=0.1
        )

    def losses(self, sentences: list[np.ndarray]) -> torch.Tensor:
        pairs = [torch.from_numpy(np.stack([s[:-1], s[1:]], axis=1)) for s in sentences]
        if self.packed:
            batch = pack_sequence(pairs, enforce_sorted=False)
            ids, targets = batch.data.T
            return -self.output(
                self.gru(batch._replace(data=self.embedding(ids)))[0].data, targets
            )[0]
        ids, targets = pad_sequence(pairs, padding_value=-1).unbind(2)
        states = self.gru(self.embedding(ids.clamp(min=0)))[0]
        return -self.output(states[targets >= 0], targets[targets >= 0])[0]

    def learn(self, sentences: list[np.ndarray]) -> None:
        self.optimizer.zero_grad()
        self.losses(sentences).sum().backward()
        self.optimizer.step()

    @torch.no_grad()
    def perplexity(self, sentences: list[np.ndarray]) -> float:
        return self.losses(sentences).mean().exp().item()

    def train_epoch(self, sentences: list[np.ndarray], rng: np.random.Generator) -> None:
        order = rng.permutation(len(sentences))
        for first in range(0, len(order), example.BATCH):
            self.learn([sentences[i] for i in order[first : first + example.BATCH]])


def training(threads: int) -> Table:
    corpus, table = example.Corpus(example.read_text(None)), Table("examples/language_model.py")
    rng, words = np.random.default_rng(0), len(corpus.words)

    def add_row(name: str, model: example.LanguageModel | TorchModel, train_epoch: Call) -> None:
        seconds = min(timeit.repeat(train_epoch, number=1, repeat=EPOCHS))
        speed = sum(len(sentence) - 1 for sentence in corpus.training) / seconds
        perplexity = f"{model.perplexity(corpus.held_out):.1f}"
        table.rows.append(
            {"model": name, "tokens a second": f"{speed:,.0f}", "perplexity": perplexity}
        )

    draft = example.LanguageModel(sk.CodeTree.huffman(corpus.counts), rng)
    add_row("seqkern, Huffman's tree", draft, partial(draft.train, corpus.training, 1))
    tree = sk.CodeTree.cluster(*sk.hsoftmax.class_vectors(draft.states(corpus.training), words))
    model = example.LanguageModel(tree, rng)
    add_row("seqkern, clustered tree", model, partial(model.train, corpus.training, 1))
    for layout in ("packed", "padded"):
        peer = TorchModel(words, packed=layout == "packed")
        add_row(f"PyTorch, {layout}", peer, partial(peer.train_epoch, corpus.training, rng))
    return table
