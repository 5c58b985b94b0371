"""The interface of an algorithm. Throughout, x is the server's weights and y a client's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import attrs

from fedstate.algorithms.vector import Parts, Vector
from fedstate.backends import Array, Backend
from fedstate.optimizers import Optimizer

# The gradient at some weights, on the batch of the present step.
Gradient: TypeAlias = Callable[[Vector], Vector]
# From a client's weights and that function to what its optimizer takes for the gradient.
Direction: TypeAlias = Callable[[Vector, Gradient], Vector]

# The name under which a client's delta is sent.
DELTA = "delta"


class LocalOptimizer(NamedTuple):
    """The clients' optimizer, on vectors.

    Attributes:
        settings: `Client.optimizer`.
        proximal: `Client.proximal`.
    """

    settings: Optimizer
    proximal: float

    def initialize(self, x: Vector) -> Parts:
        state = self.settings.initialize(x.ops, x.ops.specs([*x.arrays.values()]))
        return _named(x, dict(state))

    def step(self, state: Parts, x: Vector, gradient: Vector, rate: Array) -> tuple[Parts, Vector]:
        """The next state and weights."""

        def listed(vector: Vector) -> list[Array]:
            return [vector.arrays[name] for name in x.arrays]

        slots = {k: listed(part) if isinstance(part, Vector) else part for k, part in state.items()}
        slots, weights = self.settings.apply(x.ops, slots, listed(x), listed(gradient), rate)
        return _named(x, dict(slots)), Vector(x.ops, dict(zip(x.arrays, weights, strict=True)))


def _named(x: Vector, slots: Parts) -> Parts:
    return {
        name: Vector(x.ops, dict(zip(x.arrays, part, strict=True)))
        if isinstance(part, list)
        else part
        for name, part in slots.items()
    }


class ClientView(NamedTuple):
    """What a client knows in a round. No vector has personal or non-trainable weights.

    Attributes:
        ops: The backend, whose operations have NumPy's names.
        x: The server's weights.
        server: The server's state.
        state: This client's, as it was when the round began.
        steps: How many steps it takes, as a float.
        rate: Its learning rate.
        optimizer: Its optimizer.
        full_gradient: In `reply`, if `needs_full_gradient`: the gradient at x on all its rows.
    """

    ops: Backend
    x: Vector
    server: Parts
    state: Parts
    steps: Array
    rate: Array
    optimizer: LocalOptimizer
    full_gradient: Vector | None = None


class ServerView(NamedTuple):
    """What the server knows at the end of a round.

    Attributes:
        ops: The backend.
        x: Its weights.
        state: Its state, as it was when the round began.
        received: "delta", as the rule combined it, and the mean or sum of each thing in `sends`.
        clients: How many clients counted; under a private rule, how many were expected.
        population: How many clients have rows.
        optimizer: That of the clients.
    """

    ops: Backend
    x: Vector
    state: Parts
    received: Parts
    clients: Array
    population: int
    optimizer: LocalOptimizer


class Reply(NamedTuple):
    """What a client sends besides its weights, and the parts of its state that changed.

    A "delta" in `sent` takes the place of y - x.
    """

    sent: Mapping[str, Vector | Array] = {}
    state: Mapping[str, Vector | Array] = {}


class Algorithm:
    """Override what differs from FedAvg. Methods are pure, since they are compiled and vectorised.

    A state is a dict whose values are vectors or arrays, and keeps its first form.

    Attributes:
        sends: How the server combines each thing that `reply` sends. A "mean" is weighted, and is
            the median under a robust rule. A "sum" is not weighted, and needs the plain mean as the
            rule. The delta is a "mean" unless it is listed.
        needs_full_gradient: Whether `reply` reads it, at the cost of one more pass over the rows.
        covers_personal: Whether `direction` also gets the personal weights. Otherwise those follow
            their plain gradient.
        broadcasts_state: Whether clients read the server's state, which `bytes_down` then counts.
    """

    sends: ClassVar[Mapping[str, Literal["mean", "sum"]]] = {}
    needs_full_gradient: ClassVar[bool] = False
    covers_personal: ClassVar[bool] = False
    broadcasts_state: ClassVar[bool] = True

    def check(self, optimizer: LocalOptimizer) -> None:
        """Raises a `ValueError` if the algorithm would be wrong with this client optimizer."""

    def server_state(self, x: Vector, optimizer: LocalOptimizer) -> Parts:
        """Before the first round."""
        return {}

    def client_state(self, x: Vector) -> Parts:
        """Before a client's first round, whose weights are x."""
        return {}

    def direction(self, client: ClientView) -> Direction:
        """What the client steps along. What is computed outside the result is so once a round."""
        return lambda y, gradient: gradient(y)

    def own_direction(self, client: ClientView) -> Direction | None:
        """If not None, the client also trains a model of its own along this, and uses that one."""
        return None

    def fixed_statistics(self, client: ClientView) -> Parts | None:
        """If not None, a state that the client's optimizer reads in every step, and leaves."""
        return None

    def reply(self, client: ClientView, y: Vector) -> Reply:
        """After the last step."""
        return Reply()

    def combine(self, server: ServerView) -> tuple[Vector, Parts]:
        """The delta for the server's optimizer, and the server's next state."""
        return server.received[DELTA], server.state


@attrs.frozen
class FedAvg(Algorithm):
    """Clients step along their gradients, and nobody remembers anything."""


def fed_avg() -> Algorithm:
    """Federated averaging (McMahan et al. 2017)."""
    return FedAvg()
