"""Algorithms that keep unlike clients from pulling the model off the common optimum."""

from __future__ import annotations

import math

import attrs

from fedstate.algorithms.base import (
    Algorithm,
    ClientView,
    Direction,
    LocalOptimizer,
    Reply,
    ServerView,
)
from fedstate.algorithms.vector import Parts, Vector
from fedstate.backends import Array
from fedstate.optimizers import SGD
from fedstate.settings import checked, real


@attrs.frozen
class Scaffold(Algorithm):
    sends = {"change": "sum"}  # noqa: RUF012

    def check(self, optimizer: LocalOptimizer) -> None:
        if type(optimizer.settings) is not SGD or optimizer.settings.momentum:
            raise ValueError(
                "scaffold takes a client's delta over its steps and rate for its mean gradient, "
                "which holds only under plain sgd. Put momentum or Adam on the server, or use "
                "mime_lite."
            )

    def server_state(self, x: Vector, optimizer: LocalOptimizer) -> Parts:
        return {"control": x.zeros()}

    def client_state(self, x: Vector) -> Parts:
        return {"control": x.zeros()}

    def direction(self, client: ClientView) -> Direction:
        correction = client.server["control"] - client.state["control"]
        return lambda y, gradient: gradient(y) + correction

    def reply(self, client: ClientView, y: Vector) -> Reply:
        # At a rate of 0, as in a warm-up, a client learns nothing of its gradient.
        has_moved = client.rate > 0
        length = client.ops.where(has_moved, client.steps * client.rate, client.steps)
        change = (-client.server["control"] - (y - client.x) / length) * has_moved
        return Reply({"change": change}, {"control": client.state["control"] + change})

    def combine(self, server: ServerView) -> tuple[Vector, Parts]:
        control = server.state["control"] + server.received["change"] / server.population
        return server.received["delta"], {"control": control}


@attrs.frozen
class FedNova(Algorithm):
    sends = {"length": "mean"}  # noqa: RUF012

    def check(self, optimizer: LocalOptimizer) -> None:
        settings = optimizer.settings
        if (
            type(settings) is not SGD
            or settings.nesterov
            or (settings.momentum and optimizer.proximal)
        ):
            raise ValueError(
                "fed_nova must know how much each gradient counts in a client's delta: the client "
                "needs sgd, with plain momentum or a proximal term but not both"
            )

    def reply(self, client: ClientView, y: Vector) -> Reply:
        length = _length(client)
        return Reply({"delta": (y - client.x) / length, "length": length})

    def combine(self, server: ServerView) -> tuple[Vector, Parts]:
        return server.received["length"] * server.received["delta"], {}


def _length(client: ClientView) -> Array:
    """The sum of the factors with which a client's gradients enter its delta, over its rate."""
    ops, steps = client.ops, client.steps
    rho = client.optimizer.settings.hyperparameters.get("momentum", 0.0)
    if rho == 1:
        return steps * (steps + 1) / 2
    if rho:
        return (steps + rho * ops.expm1(steps * math.log(rho)) / (1 - rho)) / (1 - rho)
    if client.optimizer.proximal:
        pull = client.rate * client.optimizer.proximal + 1e-20
        # Both are 1 - (1 - pull) ** steps. The second keeps its digits when the pull is small.
        large, small = 1 - (1 - pull) ** steps, -ops.expm1(-steps * pull * (1 + pull / 2))
        return ops.where(pull > 3e-3, large, small) / pull
    return steps


@attrs.frozen
class FedDyn(Algorithm):
    alpha: float = checked(real, 0, math.inf, "()")
    sends = {"delta": "sum"}  # noqa: RUF012
    broadcasts_state = False

    def server_state(self, x: Vector, optimizer: LocalOptimizer) -> Parts:
        return {"drift": x.zeros()}

    def client_state(self, x: Vector) -> Parts:
        return {"drift": x.zeros()}

    def direction(self, client: ClientView) -> Direction:
        anchor = client.x - client.state["drift"]
        return lambda y, gradient: gradient(y) + self.alpha * (y - anchor)

    def reply(self, client: ClientView, y: Vector) -> Reply:
        return Reply(state={"drift": client.state["drift"] + (y - client.x)})

    def combine(self, server: ServerView) -> tuple[Vector, Parts]:
        total = server.received["delta"]
        drift = server.state["drift"] + total / server.population
        return total / server.clients + drift, {"drift": drift}


@attrs.frozen
class MimeLite(Algorithm):
    sends = {"gradient": "mean"}  # noqa: RUF012
    needs_full_gradient = True

    def server_state(self, x: Vector, optimizer: LocalOptimizer) -> Parts:
        return optimizer.initialize(x)

    def fixed_statistics(self, client: ClientView) -> Parts:
        return client.server

    def reply(self, client: ClientView, y: Vector) -> Reply:
        return Reply({"gradient": client.full_gradient})

    def combine(self, server: ServerView) -> tuple[Vector, Parts]:
        gradient, no_rate = server.received["gradient"], server.clients * 0
        statistics, _ = server.optimizer.step(server.state, server.x, gradient, no_rate)
        return server.received["delta"], statistics


def scaffold() -> Algorithm:
    """SCAFFOLD, option II (Karimireddy et al. 2020). Clients need plain SGD.

    A client steps along g + c - c_i, then sets c_i <- c_i - c - delta / (steps * rate). The server
    adds the sum of those changes, over the number of all clients, to c.
    """
    return Scaffold()


def fed_nova() -> Algorithm:
    """FedNova (Wang et al. 2020): a client's delta counts for no more because it took more steps.

    With a for a client's effective number of steps, the server takes mean(a) * mean(delta / a).
    """
    return FedNova()


def fed_dyn(alpha: float) -> Algorithm:
    """FedDyn (Acar et al. 2021).

    A client steps along g + alpha * (y - x + h_i), then adds its delta to h_i. The server takes the
    unweighted mean of the deltas, plus the mean of h_i over all clients.
    """
    return FedDyn(alpha)


def mime_lite() -> Algorithm:
    """MimeLite (Karimireddy et al. 2021), for clients with momentum, Adam or the like.

    Their optimizer reads the server's statistics and leaves them. The server updates those with the
    mean of the clients' gradients at its weights, on all their rows.
    """
    return MimeLite()
