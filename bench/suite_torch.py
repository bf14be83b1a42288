"""asv suites for the PyTorch modules."""


class Step:
    params = (["GRU", "LSTM"], ["accelerate", "freeze"])
    param_names = ("cell", "call")

    def setup(self, cell: str, call: str) -> None:
        import torch

        import seqkern.torch

        layer = getattr(torch.nn, cell)(128, 128).requires_grad_(False)
        self.layer, self.x = getattr(seqkern.torch, call)(layer), torch.randn(1, 1, 128)
        self.state = self.layer(self.x)[1]

    def time_step(self, *_: object) -> None:
        self.layer(self.x, self.state)
