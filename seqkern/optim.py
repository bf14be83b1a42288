"""Optimisers that update NumPy arrays in place, by PyTorch's formulas.

A step is one fused, threaded pass over each parameter, and for `SparseRows` only over those rows.
It has the same bits at any thread count. Models are immutable, so train copies of their
``weights``, and hand those to ``with_weights`` after each step.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from seqkern import _core
from seqkern._types import Array
from seqkern.indexing import SparseRows

__all__ = ["SGD", "Adagrad", "Adam"]


def _as_list(items: Iterable[Any], name: str) -> list[Any]:
    """List the items, but refuse one array or a dict, which would give its rows or its keys."""
    if isinstance(items, np.ndarray | SparseRows | Mapping) or not isinstance(items, Iterable):
        raise TypeError(
            f"{name} must be a list with an entry for each parameter, not {type(items).__name__}"
        )
    return list(items)


def _read_saved(saved: Any, name: str, like: Array, signed: bool) -> Array:
    """Check an array of a saved state against `like`. Only if `signed` may it be negative."""
    array = np.asarray(saved)
    if array.shape != like.shape or array.dtype.newbyteorder("=") != like.dtype:
        raise ValueError(
            f"{name} must be {like.dtype} of shape {like.shape}, "
            f"not {array.dtype} of shape {array.shape}"
        )
    if np.isnan(array).any() or (not signed and (array < 0).any()):
        raise ValueError(f"{name} holds NaN{'' if signed else ' or a negative number'}")
    return array


class _Optimizer:
    """What the optimisers share. Each keeps some of `means` and `squares` for every parameter."""

    # Each setting's upper bound, which it must stay below.
    _BOUNDS: ClassVar[Mapping[str, float]] = {
        "lr": math.inf,
        "momentum": math.inf,
        "beta1": 1,
        "beta2": 1,
        "eps": math.inf,
        "weight_decay": math.inf,
    }
    # The settings that states and pickles from before weight decay lack.
    _NO_DECAY: ClassVar[Mapping[str, float]] = {"weight_decay": 0}

    def __init__(self, params: Iterable[Array], **settings: float) -> None:
        self._params = _as_list(params, "params")
        if not self._params:
            raise ValueError("params is empty")
        self._settings = self._read_settings(settings)
        self._stepper = self._new_stepper(self._settings)

    def _rule(self, settings: Mapping[str, float]) -> str:
        """Name the rule that `_core.Stepper` applies with these settings."""
        raise NotImplementedError

    def _new_stepper(self, settings: Mapping[str, float]) -> _core.Stepper:
        return _core.Stepper(self._rule(settings), self._params, SparseRows)

    def _read_settings(self, settings: Mapping[str, Any]) -> dict[str, float]:
        return {
            name: _core.read_setting(value, name, self._BOUNDS[name], name == "eps")
            if name in self._BOUNDS
            else _core.read_flag(value, name)
            for name, value in settings.items()
        }

    @property
    def params(self) -> tuple[Array, ...]:
        """The arrays that `step` updates."""
        return tuple(self._params)

    @property
    def lr(self) -> float:
        """The learning rate. Set it to follow a schedule."""
        return self._settings["lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        self._settings |= self._read_settings({"lr": value})

    @property
    def state(self) -> dict[str, Any]:
        """A copy of all but the parameters, fit for `save`. Assign it to resume, `lr` included."""
        return {
            "optimizer": type(self).__name__,
            **self._settings,
            "steps": self._stepper.steps.copy(),
            "means": [array.copy() for array in self._stepper.means],
            "squares": [array.copy() for array in self._stepper.squares],
        }

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        keys = {"optimizer", *self._settings, "steps", "means", "squares"}
        if isinstance(state, Mapping):  # an older state lacks weight decay, so keep ours
            state = {name: self._settings[name] for name in self._NO_DECAY} | dict(state)
        if not isinstance(state, Mapping) or set(state) != keys:
            found = sorted(map(str, state)) if isinstance(state, Mapping) else type(state).__name__
            raise ValueError(f"{type(self).__name__}'s state has keys {sorted(keys)}, not {found}")
        settings = self._read_settings({name: state[name] for name in self._settings})
        stepper = self._new_stepper(settings)
        for key, arrays in (("means", stepper.means), ("squares", stepper.squares)):
            saved = _as_list(state[key], f"state[{key!r}]")
            if len(saved) != len(arrays):
                raise ValueError(f"state[{key!r}] has {len(saved)} arrays, not {len(arrays)}")
            for i, array in enumerate(arrays):
                array[...] = _read_saved(saved[i], f"state[{key!r}][{i}]", array, key == "means")
        stepper.steps[...] = _read_saved(state["steps"], "state['steps']", stepper.steps, False)
        self._settings, self._stepper = settings, stepper

    def __getstate__(self) -> dict[str, Any]:
        return {"params": self._params, "settings": self._settings, "state": self.state}

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        self._params, self._settings = pickled["params"], {**self._NO_DECAY, **pickled["settings"]}
        self.state = pickled["state"]

    def step(
        self, grads: Iterable[ArrayLike | SparseRows | None], *, max_norm: float | None = None
    ) -> float:
        """Update the parameters in place.

        If any gradient is misshapen or not finite, it raises ValueError and changes nothing.

        Parameters
        ----------
        grads : list of array_like, SparseRows or None
            One for each parameter. Sparse rows may come in any order, and repeated ones add up.
            None leaves a parameter and its state as they are.
        max_norm : float, optional
            Scale all gradients down to this total norm, as ``clip_grad_norm_`` does. The arrays
            in `grads` are not changed.

        Returns
        -------
        float
            The total norm of the gradients, before clipping.

        Examples
        --------
        >>> bias, table = np.zeros(1), np.zeros(3)
        >>> optimizer = sk.optim.SGD([bias, table], lr=0.5)
        >>> optimizer.step([[3.0], sk.SparseRows([2, 2], [1.0, 3.0])])
        5.0
        >>> bias, table
        (array([-1.5]), array([ 0.,  0., -2.]))
        """
        limit = math.inf
        if max_norm is not None and not (isinstance(max_norm, float) and max_norm == limit):
            limit = _core.read_setting(max_norm, "max_norm", limit, True)
        settings = self._settings
        return self._stepper.step(
            _as_list(grads, "grads"),
            limit,
            settings["lr"],
            settings.get("beta1", settings.get("momentum", 0)),
            settings.get("beta2", 0),
            settings.get("eps", 0),
            settings["weight_decay"],
            bool(settings.get("decoupled_weight_decay")),
        )


class SGD(_Optimizer):
    """Gradient descent: ``m = momentum * m + grad``, then ``param -= lr * m``.

    Momentum keeps every row moving, so with it a sparse step costs as much as a dense one.

    Parameters
    ----------
    params : list of float32 or float64 ndarray
        Writable, C-contiguous and apart from each other.
    lr : float
    momentum : float
    weight_decay : float
        ``weight_decay * param`` is added to the clipped gradient. A sparse step decays only the
        rows that it touches, which with momentum is all of them.

    Examples
    --------
    >>> weight = np.ones(2)
    >>> norm = sk.optim.SGD([weight], lr=0.1).step([[3.0, 4.0]], max_norm=1)
    >>> weight.round(3)
    array([0.94, 0.92])
    """

    def __init__(
        self, params: Iterable[Array], lr: float, momentum: float = 0, *, weight_decay: float = 0
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay)

    def _rule(self, settings: Mapping[str, float]) -> str:
        return "momentum" if settings["momentum"] else "plain"


class Adagrad(_Optimizer):
    """Adagrad: ``v += grad**2``, then ``param -= lr * grad / (sqrt(v) + eps)``.

    Parameters
    ----------
    params, lr, weight_decay
        As for `SGD`.
    initial_accumulator_value : float
        What ``v`` starts from.
    eps : float
        Positive.

    Examples
    --------
    >>> table = np.zeros((3, 2))
    >>> norm = sk.optim.Adagrad([table], lr=0.1).step([sk.SparseRows([1], [[5.0, -0.2]])])
    >>> table[1].round(3)
    array([-0.1,  0.1])
    """

    def __init__(
        self,
        params: Iterable[Array],
        lr: float,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        weight_decay: float = 0,
    ) -> None:
        initial = _core.read_setting(initial_accumulator_value, "initial_accumulator_value")
        super().__init__(params, lr=lr, eps=eps, weight_decay=weight_decay)
        if initial:  # untouched zeros take no memory
            for squares in self._stepper.squares:
                squares.fill(initial)

    def _rule(self, settings: Mapping[str, float]) -> str:
        return "adagrad"


class Adam(_Optimizer):
    """Adam, as ``torch.optim.Adam`` for an array and ``torch.optim.SparseAdam`` for `SparseRows`.

    So the rows that a sparse gradient leaves out keep their values and their averages.

    Parameters
    ----------
    params, lr, weight_decay
        As for `SGD`.
    betas : (float, float)
        How much of the averages of the gradient and of its square a step keeps.
    eps : float
        Positive.
    decoupled_weight_decay : bool
        Decay by ``param *= 1 - lr * weight_decay`` in place of the gradient's term, as AdamW does.

    Examples
    --------
    >>> weight = np.zeros(2)
    >>> optimizer = sk.optim.Adam([weight], lr=0.01)
    >>> norm = optimizer.step([[5.0, -0.2]])
    >>> weight.round(3)
    array([-0.01,  0.01])
    >>> resumed = sk.optim.Adam([weight.copy()], lr=0.01)
    >>> resumed.state = optimizer.state
    """

    _NO_DECAY: ClassVar[Mapping[str, float]] = {"weight_decay": 0, "decoupled_weight_decay": False}

    def __init__(
        self,
        params: Iterable[Array],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
    ) -> None:
        if np.shape(betas) != (2,):
            raise ValueError(f"betas must be a pair of numbers, not {betas!r}")
        super().__init__(
            params,
            lr=lr,
            beta1=betas[0],
            beta2=betas[1],
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _rule(self, settings: Mapping[str, float]) -> str:
        return "adam"
