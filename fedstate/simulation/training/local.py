"""All that a client does in a round, under any algorithm."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import attrs
import numpy as np

from fedstate.algorithms.base import Algorithm, ClientView, Direction
from fedstate.algorithms.local import ClippedGradient, Proximal
from fedstate.algorithms.vector import Parts, Vector, as_parts, as_plain
from fedstate.backends import Array, Nest, offsets
from fedstate.server.exchange import Exchange, conformed
from fedstate.server.layout import NON_TRAINABLE, TRAINABLE
from fedstate.simulation.client import Client
from fedstate.simulation.cohorts.schedule import Lanes
from fedstate.simulation.training.loops import ClientProgram, Loop, StepFunction
from fedstate.simulation.training.memories import Held, are_finite, recalled
from fedstate.simulation.training.roles import Named, only
from fedstate.simulation.training.steps import Hook, Progress, Steps, Totals
from fedstate.simulation.training.uplink import REMAINDER, Uplink
from fedstate.state import nests
from fedstate.state.clients.states import OWN_MODEL, PERSONAL


class Trained(NamedTuple):
    """What a client sends, by channel; its totals; its state, by part; and if that is finite."""

    channels: dict[str, list[Array]]
    totals: Totals
    kept: dict[str, list[Array]]
    is_sound: Array


class _Own(NamedTuple):
    """A client's parts as the round begins, its numbers of steps and of rows, and its seed."""

    parts: Parts
    steps: Array
    rows: Array
    seed: Array


class LocalTraining:
    """Builds a client's program.

    Attributes:
        packings: The form of each part that a client keeps.
    """

    def __init__(self, steps: Steps, client: Client, exchange: Exchange, uplink: Uplink) -> None:
        self._steps, self._client, self._exchange, roles = steps, client, exchange, steps.roles
        self._uplink, self.packings = uplink, exchange.kept | uplink.packings
        if roles.personal:
            self.packings[PERSONAL] = roles.packing(roles.personal)
        if exchange.has_own_model:
            self.packings[OWN_MODEL] = roles.packing(roles.changing)

    def program(self, weights: Named, server_state: Parts, rate: Array) -> ClientProgram:
        """For a round in which the server has these weights and this state. It gives `Trained`."""
        steps, exchange, algorithm = self._steps, self._exchange, self._exchange.algorithm
        ops, roles = steps.model.ops, steps.roles
        x = exchange.vector(ops, [weights[name] for name in roles.shared])

        def open_(held: Mapping[str, Held], lane: Lanes) -> _Own:
            first = conformed(
                ops, as_plain(algorithm.client_state(x)), exchange.kept, "client_state"
            )
            first[PERSONAL] = only(weights, roles.personal)
            if self._uplink.packings:
                first[REMAINDER] = x.zeros().arrays
            parts: Parts = {}
            for name, packing in self.packings.items():
                if name == OWN_MODEL:
                    first[name] = only(weights, roles.changing) | parts.get(PERSONAL, {})
                parts[name] = recalled(ops, held[name], packing, first[name])
            # A lane without a client has no steps, by which nothing may be divided.
            count = ops.cast(ops.maximum(lane.steps, 1), ops.dtype(rate))
            return _Own(parts, count, lane.rows, lane.seed)

        def view(own: _Own) -> ClientView:
            server = as_parts(ops, server_state)
            state = as_parts(ops, only(own.parts, exchange.kept))
            return ClientView(ops, x, server, state, own.steps, rate, exchange.optimizer)

        def start(own: _Own, part: str = PERSONAL) -> Named:
            return weights | own.parts.get(part, {})

        def close(own: _Own, ends: list[Nest]) -> Trained:
            client, end, parts = view(own), ends[0], dict(own.parts)
            if algorithm.needs_full_gradient:
                total = Vector(ops, only(ends[-1][0], roles.shared))
                client = client._replace(full_gradient=total / own.rows)
            shared = [end.weights[name] for name in roles.shared]
            reply = algorithm.reply(client, exchange.vector(ops, shared))
            state = only(parts, exchange.kept) | as_plain(dict(reply.state))
            parts |= conformed(ops, state, exchange.kept, "reply")
            parts[PERSONAL] = steps.narrow(end.weights)
            parts[OWN_MODEL] = steps.narrow(ends[1].weights) if exchange.has_own_model else {}
            channels = exchange.sent_channels(ops, dict(reply.sent))
            if self._uplink.sends_deltas:
                pairs = zip(shared, x.arrays.values(), strict=True)
                delta = channels.get(TRAINABLE) or [offsets.subtract(ops, *pair) for pair in pairs]
                shared, left = self._uplink.sent(
                    delta, parts[REMAINDER] if self._uplink.packings else None, own.seed
                )
                parts |= {REMAINDER: left} if left else {}
            channels |= {TRAINABLE: shared, NON_TRAINABLE: [end.weights[k] for k in roles.sent]}
            return self._trained(channels, end.totals, parts)

        loops = [training_loop(steps, start, view, [*modifiers(self._client), algorithm])]
        if exchange.has_own_model:
            hooks = [*modifiers(attrs.evolve(self._client, proximal=0)), _OwnModel(algorithm)]
            loops.append(training_loop(steps, lambda own: start(own, OWN_MODEL), view, hooks))
        if algorithm.needs_full_gradient:
            loops.append(
                Loop(
                    lambda own: steps.first_sum(weights),
                    lambda own: steps.summing_gradients(start(own)),
                    is_sweep=True,
                )
            )
        return ClientProgram(open_, loops, close)

    def _trained(self, channels: dict[str, list[Array]], totals: Totals, parts: Parts) -> Trained:
        ops = self._steps.model.ops
        kept = {name: packing.arrays(parts[name]) for name, packing in self.packings.items()}
        is_sound = are_finite(ops, nests.leaves_of(kept))
        if kept:
            # A client whose own state diverged is dropped, as one whose update did.
            sent = channels[TRAINABLE]
            sizes = [int(np.prod(x.shape)) or np.inf for x in sent]
            least = sent[place := int(np.argmin(sizes))]
            sent[place] = ops.where(is_sound, least, ops.cast(np.nan, ops.dtype(least)))
        return Trained(channels, totals, kept, is_sound)


def modifiers(client: Client) -> list[Algorithm]:
    """What the client's own settings do to its gradients, before any algorithm sees them."""
    proximal: list[Algorithm] = [Proximal(client.proximal)] if client.proximal else []
    return [*proximal, ClippedGradient(client.clip_norm)] if client.clip_norm else proximal


def training_loop(
    steps: Steps,
    weights: Callable[[Nest], Named],
    view: Callable[[Nest], ClientView],
    algorithms: list[Algorithm],
) -> Loop:
    """Training from a client's `weights`, along the directions of all `algorithms`."""

    def start(own: Nest) -> Progress:
        fixed = algorithms[-1].fixed_statistics(client := view(own))
        return steps.first_progress(weights(own), client.optimizer, fixed)

    def stepper(own: Nest) -> StepFunction:
        fixed = algorithms[-1].fixed_statistics(client := view(own))
        turning = (one for one in algorithms if type(one).direction is not Algorithm.direction)
        hooks = [Hook(one.direction(client), one.covers_personal) for one in turning]
        return steps.training(weights(own), hooks, client.optimizer, fixed, client.rate)

    return Loop(start, stepper)


@attrs.frozen
class _OwnModel(Algorithm):
    """An algorithm's `own_direction` as a `direction`."""

    algorithm: Algorithm

    def direction(self, client: ClientView) -> Direction:
        direction = self.algorithm.own_direction(client)
        assert direction is not None
        return direction
