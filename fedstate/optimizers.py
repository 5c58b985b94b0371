"""Optimizers for the server and for simulated clients, with the formulas of TFF 0.87."""

from __future__ import annotations

import abc
import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, TypeAlias

import attrs
import numpy as np

from fedstate.backends import Array, Backend, Nest, dtypes, offsets
from fedstate.backends.tiles import Spec
from fedstate.settings import checked, flag, instance, real
from fedstate.state.slots import MASTERS

__all__ = ["Optimizer", "adagrad", "adam", "sgd", "yogi"]

# A number, or a function of the round, which counts from 0.
Rate: TypeAlias = float | Callable[[int], float]


def _rate(name: str, value: object) -> Rate:
    return value if callable(value) else real(name, value)


@attrs.frozen
class Optimizer(abc.ABC):
    """Moves weights against their gradients. Its state is `()` or a dict of arrays."""

    learning_rate: Rate = checked(_rate)
    # True lets a backend pass `step` flat pieces of the leaves, which is faster.
    is_elementwise: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        """A new `step` must make that promise itself."""
        if "step" in vars(cls) and "is_elementwise" not in vars(cls):
            cls.is_elementwise = False

    @property
    @abc.abstractmethod
    def slots(self) -> dict[str, float]:
        """The name and first value of each array that is kept for every weight."""

    @abc.abstractmethod
    def step(
        self, ops: Backend, rate: Array, gradient: Array, weight: Array, *slots: Array
    ) -> tuple[Array, ...]:
        """The new weight, then the new slots, of one whole leaf unless `is_elementwise`."""

    @property
    def hyperparameters(self) -> dict[str, float]:
        """The settings, besides the rate, for which `apply` can take arrays."""
        return {}

    @property
    def counts_steps(self) -> bool:
        return False

    def corrected(self, ops: Backend, rate: Array, step: Array) -> Array:
        """The rate for a step, counted from 1, of an optimizer that counts them."""
        return rate

    def rate_at(self, round_num: int) -> float:
        if not callable(self.learning_rate):
            return self.learning_rate
        return real(f"the learning rate of round {round_num}", self.learning_rate(round_num))

    def initialize(self, ops: Backend, weights: Sequence[Spec]) -> Nest:
        """Weights in half precision also get float32 masters, so that small steps add up."""
        has_half = any(dtypes.is_half(spec.dtype) for spec in weights)
        state: dict[str, Nest] = {
            name: [ops.full(spec.shape, value, ops.working_dtype(spec.dtype)) for spec in weights]
            for name, value in (self.slots | ({MASTERS: 0.0} if has_half else {})).items()
        }
        if self.counts_steps:
            state["step"] = ops.cast(0, dtypes.INT32)
        return dict(sorted(state.items())) or ()

    def apply(
        self,
        ops: Backend,
        state: Nest,
        weights: Sequence[Array],
        gradients: Sequence[Array],
        rate: Array,
        *,
        negate: bool = False,
        hyperparameters: Mapping[str, Array] | None = None,
    ) -> tuple[Nest, list[Array]]:
        """The new state and weights. With `negate`, `gradients` are deltas."""

        def tuned(dtype: np.dtype) -> Optimizer:
            other = copy.copy(self) if hyperparameters else self
            for name, value in (hyperparameters or {}).items():
                object.__setattr__(other, name, ops.cast(value, dtype))
            return other

        new_state = {}
        if self.counts_steps:
            new_state["step"] = ops.cast(state["step"] + 1, dtypes.INT32)
            step = ops.cast(new_state["step"], ops.dtype(rate))
            rate = tuned(ops.dtype(rate)).corrected(ops, rate, step)

        has_masters = MASTERS in state
        names = [MASTERS] * has_masters + list(self.slots)

        def update(weight: Array, *rest: Array) -> tuple[Array, ...]:
            dtype = ops.dtype(weight)
            working = ops.working_dtype(dtype)
            gradient = ops.cast(-rest[-1] if negate else rest[-1], working)
            wide = (
                offsets.restored(ops, weight, rest[0]) if has_masters else ops.cast(weight, working)
            )
            wide, *slots = tuned(working).step(
                ops, ops.cast(rate, working), gradient, wide, *rest[has_masters:-1]
            )
            return ops.cast(wide, dtype), *[wide] * has_masters, *slots

        old_slots = [state[name] for name in names]
        if self.is_elementwise:
            new = ops.map_leaves(update, 1 + len(old_slots), weights, *old_slots, gradients)
        else:
            results = list(map(update, weights, *old_slots, gradients))
            new = [[result[part] for result in results] for part in range(1 + len(old_slots))]
        weights, *slots = new
        return dict(sorted([*zip(names, slots, strict=True), *new_state.items()])) or (), weights


@attrs.frozen
class SGD(Optimizer):
    """v <- momentum * v + g, then w <- w - rate * v (Hsu et al. 2019)."""

    momentum: float | None = checked(real, 0, 1, "[]", optional=True)
    nesterov: bool = checked(flag, default=False)
    weight_decay: float = checked(real, default=0.0)
    is_elementwise = True

    def __attrs_post_init__(self) -> None:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum")

    @property
    def slots(self) -> dict[str, float]:
        return {"velocity": 0.0} if self.momentum else {}

    @property
    def hyperparameters(self) -> dict[str, float]:
        return {"momentum": self.momentum} if self.momentum else {}

    def step(
        self, ops: Backend, rate: Array, gradient: Array, weight: Array, *slots: Array
    ) -> tuple[Array, ...]:
        gradient = gradient + self.weight_decay * weight if self.weight_decay else gradient
        if not slots:
            return (weight - rate * gradient,)
        velocity = self.momentum * slots[0] + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return weight - rate * direction, velocity


@attrs.frozen
class _Moments(Optimizer):
    """m <- m + (1 - beta_1) * (g - m), then w <- w - rate * m / (sqrt(v) + epsilon)."""

    beta_1: float = checked(real, 0, 1)
    beta_2: float = checked(real, 0, 1)
    epsilon: float = checked(real)
    bias_correction: bool = checked(flag)
    is_elementwise = True

    @abc.abstractmethod
    def change(self, ops: Backend, second: Array, square: Array) -> Array:
        """What v moves by, before the factor 1 - beta_2."""

    @property
    def hyperparameters(self) -> dict[str, float]:
        return {"beta_1": self.beta_1, "beta_2": self.beta_2, "epsilon": self.epsilon}

    @property
    def counts_steps(self) -> bool:
        return True

    def corrected(self, ops: Backend, rate: Array, step: Array) -> Array:
        def one_minus_power(beta: float | Array) -> Array:
            if not isinstance(beta, float):
                return -ops.expm1(step * ops.log(beta))
            return -ops.expm1(step * (math.log(beta) if beta else -math.inf))

        if not self.bias_correction:
            return rate
        return rate * ops.sqrt(one_minus_power(self.beta_2)) / one_minus_power(self.beta_1)

    def step(
        self, ops: Backend, rate: Array, gradient: Array, weight: Array, *slots: Array
    ) -> tuple[Array, ...]:
        first, second = slots
        first = first + (1 - self.beta_1) * (gradient - first)
        second = second + (1 - self.beta_2) * self.change(ops, second, gradient * gradient)
        return weight - rate * first / (ops.sqrt(second) + self.epsilon), first, second


@attrs.frozen
class Adam(_Moments):
    """v <- v + (1 - beta_2) * (g^2 - v) (Kingma and Ba 2015)."""

    @property
    def slots(self) -> dict[str, float]:
        return {"accumulator": 0.0, "preconditioner": 0.0}

    def change(self, ops: Backend, second: Array, square: Array) -> Array:
        return square - second


@attrs.frozen
class Yogi(_Moments):
    """v <- v + (1 - beta_2) * sign(g^2 - v) * g^2 (Zaheer et al. 2018)."""

    initial_preconditioner_value: float = checked(real)

    @property
    def slots(self) -> dict[str, float]:
        return {"accumulator": 0.0, "preconditioner": self.initial_preconditioner_value}

    def change(self, ops: Backend, second: Array, square: Array) -> Array:
        return ops.sign(square - second) * square


@attrs.frozen
class Adagrad(Optimizer):
    """v <- v + g^2, then w <- w - rate * g / sqrt(v + epsilon) (Duchi et al. 2011)."""

    initial_preconditioner_value: float = checked(real)
    epsilon: float = checked(real)
    is_elementwise = True

    @property
    def slots(self) -> dict[str, float]:
        return {"preconditioner": self.initial_preconditioner_value}

    @property
    def hyperparameters(self) -> dict[str, float]:
        return {"epsilon": self.epsilon}

    def step(
        self, ops: Backend, rate: Array, gradient: Array, weight: Array, *slots: Array
    ) -> tuple[Array, ...]:
        squares = slots[0] + gradient * gradient
        return weight - rate * gradient / ops.sqrt(squares + self.epsilon), squares


def sgd(
    learning_rate: Rate = 0.01,
    momentum: float | None = None,
    *,
    nesterov: bool = False,
    weight_decay: float = 0.0,
) -> Optimizer:
    """Gradient descent. On the server, rate 1 is FedAvg, and with momentum FedAvgM.

    As in PyTorch, `weight_decay` times the weight is added to the gradient, and with `nesterov`
    the step is along g + momentum * v.
    """
    return SGD(learning_rate, momentum, nesterov, weight_decay)


def adam(
    learning_rate: Rate,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
    *,
    bias_correction: bool = True,
) -> Optimizer:
    """Adam. Without bias correction it is the FedAdam of Reddi et al. 2021."""
    return Adam(learning_rate, beta_1, beta_2, epsilon, bias_correction)


def yogi(
    learning_rate: Rate,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-3,
    initial_preconditioner_value: float = 1e-6,
    *,
    bias_correction: bool = True,
) -> Optimizer:
    """Yogi. Without bias correction it is the FedYogi of Reddi et al. 2021."""
    return Yogi(
        learning_rate, beta_1, beta_2, epsilon, bias_correction, initial_preconditioner_value
    )


def adagrad(
    learning_rate: Rate, initial_preconditioner_value: float = 0.1, epsilon: float = 1e-7
) -> Optimizer:
    """Adagrad."""
    return Adagrad(learning_rate, initial_preconditioner_value, epsilon)


def valid_optimizer(name: str, value: object, example: str) -> Optimizer:
    """The error for one of Keras or PyTorch shows how to write it here."""
    if not isinstance(value, Optimizer) and (ours := equivalent_of(value)):
        raise TypeError(
            f"{name} must be one of fs.optimizers, which keep no variables. For this "
            f"{type(value).__name__}, write {ours}"
        )
    optimizer: Optimizer = instance(name, value, Optimizer, example)
    return optimizer


def equivalent_of(theirs: Nest) -> str | None:
    """Our call for an optimizer of Keras or PyTorch, as text; None if there is none."""
    theirs = getattr(theirs, "inner_optimizer", theirs)
    found = (
        theirs.get_config() if hasattr(theirs, "get_config") else getattr(theirs, "defaults", {})
    )
    rate, kind = found.get("learning_rate", found.get("lr")), type(theirs).__name__.lower()
    beta_1, beta_2 = found.get("betas", (found.get("beta_1"), found.get("beta_2")))
    epsilon = found.get("epsilon", found.get("eps"))
    settings = {
        "sgd": {name: found.get(name) or None for name in ("momentum", "nesterov", "weight_decay")},
        "adam": {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon},
        "adagrad": {
            "initial_preconditioner_value": found.get("initial_accumulator_value"),
            "epsilon": epsilon,
        },
    }
    if rate is None or kind not in settings:
        return None
    first = f"{rate:.6g}" if isinstance(rate, (float, np.floating)) else "lambda round_num: ..."
    rest = "".join(f", {name}={x!r}" for name, x in settings[kind].items() if x is not None)
    return f"fs.optimizers.{kind}({first}{rest})"
