"""The fold that every rule implements."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol

import numpy as np

from fedstate.backends import Array, Backend, Nest
from fedstate.backends.base import T
from fedstate.backends.tiles import Spec
from fedstate.folds.cohort import Cohort, Selection


class Context(NamedTuple):
    """What stays the same during a round.

    Attributes:
        ops: The backend, whose operations have NumPy's names.
        leaves: The dtype and shape of each leaf of a delta.
        dtype: The float dtype of weights, norms and other numbers.
        state: The aggregator's state when the round began.
        keys: Under a private rule, a fresh random key for each leaf and one more.
        extras: What a simulation tells its attack about the round.
        named: In `add`, a dict that takes a `Selection` of the chunk's clients for a measurement.
    """

    ops: Backend
    leaves: tuple[Spec, ...]
    dtype: np.dtype
    state: Nest = ()
    keys: Array = None
    extras: Nest = ()
    named: dict[str, Selection] | None = None

    def number(self, value: Array) -> Array:
        return self.ops.cast(value, self.dtype)

    def zeros(self) -> list[Array]:
        return self.ops.zeros(self.leaves)


class Result(NamedTuple):
    """The aggregated delta, one array a leaf; the next state; and a dict of measurements."""

    delta: list[Array]
    state: Nest = ()
    measurements: Nest = ()


class PrivateRule(Protocol):
    """What a round needs to know of a differentially private rule."""

    @property
    def noise_multiplier(self) -> float: ...
    @property
    def clients_per_round(self) -> float: ...
    @property
    def seed(self) -> int | None: ...
    def random_words(self, count: int, *purpose: int) -> np.ndarray: ...
    def draw_keys(self, leaves: int, round_num: int) -> np.ndarray: ...
    def draw_secret(self, round_num: int) -> np.ndarray: ...


class Aggregator(abc.ABC):
    """A rule as a fold: start, add a chunk of clients, merge partial results, finish.

    The methods are pure functions of nests of arrays, written with `context.ops`. They may be
    compiled, and the result must not depend on how the clients were split into chunks. An
    aggregator is hashable and never changes.
    """

    @property
    def min_clients(self) -> int:
        """A round with fewer clients is skipped."""
        return 1

    @property
    def holds_cohort(self) -> bool:
        """False promises that partial results have a fixed size and keep no part of a chunk."""
        return True

    @property
    def reveals_non_finite(self) -> bool:
        """True promises that a client's NaN or infinity would show in the result, and that the
        rule needs no `Cohort.norms`. That saves a pass over the clients.
        """
        return False

    @property
    def needs_host(self) -> bool:
        """Whether `finish` must run in NumPy, outside any compiled function."""
        return False

    @property
    def private_rule(self) -> PrivateRule | None:
        """The differentially private rule that this is or wraps."""
        return None

    @property
    def for_non_trainable(self) -> Literal["median", "same", "kept"]:
        """Whether non-trainable and integer leaves get the median, this rule, or stay."""
        return "median"

    def initialize(self) -> Nest:
        """The first state: a nest of NumPy arrays."""
        return ()

    def initialize_for(self, leaves: tuple[Spec, ...]) -> Nest:
        """The same, for a rule that keeps a list with an array for each of a delta's leaves."""
        return self.initialize()

    @abc.abstractmethod
    def start(self, context: Context) -> Nest:
        """The partial result of no clients."""

    @abc.abstractmethod
    def add(self, context: Context, partial: Nest, cohort: Cohort) -> Nest:
        """The partial result with more clients. The old one is never used again."""

    @abc.abstractmethod
    def merge(self, ops: Backend, left: Nest, right: Nest) -> Nest:
        """The partial result of two sets of clients."""

    @abc.abstractmethod
    def finish(self, context: Context, partial: Nest) -> Result:
        """The round's result."""


def with_inner(outer: Mapping[str, T], inner: Mapping[str, T]) -> dict[str, T]:
    """The measurements of a wrapper and of what it wraps, whose names give way."""
    both = dict(outer)
    for name, value in inner.items():
        while name in both:
            name = f"inner_{name}"
        both[name] = value
    return both


class WholeCohort(Aggregator):
    """A rule that needs all clients at once: the partial result is a tuple of chunks."""

    @abc.abstractmethod
    def combine(self, context: Context, cohort: Cohort) -> Result:
        """The result for all of a round's clients."""

    def start(self, context: Context) -> Nest:
        return ()

    def add(self, context: Context, partial: Nest, cohort: Cohort) -> Nest:
        return (*partial, cohort)

    def merge(self, ops: Backend, left: Nest, right: Nest) -> Nest:
        return (*left, *right)

    def finish(self, context: Context, partial: Nest) -> Result:
        return self.combine(context, Cohort.join(context.ops, partial))
