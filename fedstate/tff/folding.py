"""A fold as `tff.federated_aggregate`, for the aggregation factory and for `build_process`."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from fedstate.backends import Array, Nest, dtypes
from fedstate.folds.aggregator import Aggregator
from fedstate.folds.cohort import Selection
from fedstate.optimizers import Optimizer
from fedstate.privacy import accounting
from fedstate.server.channels import (
    ChannelState,
    Contributions,
    ServerInputs,
    first_rule_state,
    model_channels,
)
from fedstate.server.fold import Fold, Outcome
from fedstate.server.layout import TRAINABLE, Layout
from fedstate.server.report import with_free_names
from fedstate.state import nests
from fedstate.tff import keys
from fedstate.tff.graphs import OPS, TffObject, as_tensors, no_rows, with_open_length

# Held clients move up when a level has this many, so that none is copied once for every arrival.
_LEVEL_SIZES = (8, 64, 512)


class Sent(NamedTuple):
    """A client's deltas, in working dtypes, for each of the fold's channels; and its weight."""

    channels: list[list[Array]]
    weight: Array


class Finished(NamedTuple):
    """A round's outcome, the aggregator's next state, and the measurements."""

    outcome: Outcome
    aggregator_state: Nest
    measurements: Nest


class FederatedFold:
    """Sums are folded as the clients arrive. For other rules the server gathers the deltas."""

    def __init__(self, layout: Layout, aggregator: Aggregator, optimizer: Optimizer | None) -> None:
        self.layout, self._aggregator, self._private = layout, aggregator, aggregator.private_rule
        self.fold = Fold(OPS, model_channels(layout, aggregator, optimizer))
        self._gathers = bool(self.fold.held)
        self._first_rule_state = first_rule_state(aggregator, layout)

    def sent(self, deltas: Mapping[str, list[Array]], weight: Array) -> Sent:
        channels = [deltas[channel.name] for channel in self.fold.channels]
        return Sent(channels, OPS.cast(weight, self.fold.dtype))

    def new_leaves(self, outcome: Outcome, old: list[Array]) -> list[Array]:
        """The model's leaves after the round, if that counts."""
        return self.layout.replace(old, {k: c.values or [] for k, c in outcome.channels.items()})

    def first_state(self) -> Nest:
        state = as_tensors(self._first_rule_state)
        return self._with_ledger(state, with_open_length(accounting.empty_ledger()))

    def aggregate(self, state: Nest, sent: TffObject) -> Nest:
        """From the state at the server and `Sent` at the clients to what `finish` takes."""
        computation = tff.tensorflow.computation
        accumulate: Callable[[Nest, Nest], Nest]
        if self._gathers:
            zero = computation(self._no_clients)()
            accumulate, merge = self._gather, _merge_levels
        else:
            # TFF evaluates the zero apart from the server, so the clients bring the rule's state.
            shared = tff.federated_map(computation(lambda s: self._rule_state(s)), state)
            sent = tff.federated_zip((sent, tff.federated_broadcast(shared)))
            zero = computation(self._no_sums)()
            accumulate, merge = self._add, self._merge_sums
        kind = zero.type_signature
        return tff.federated_aggregate(
            sent,
            zero,
            computation(lambda a, b: accumulate(a, b), kind, sent.type_signature.member),
            computation(lambda a, b: merge(a, b), kind, kind),
            computation(lambda result: result, kind),
        )

    def finish(self, state: Nest, aggregated: Nest, inputs: ServerInputs) -> Finished:
        """Inside a TensorFlow computation. `inputs` lacks only the aggregator's part."""
        fold, old = self.fold, self._rule_state(state)
        own, ledger = inputs.channels[TRAINABLE]._replace(aggregator_state=old), None
        inputs = inputs._replace(channels={**inputs.channels, TRAINABLE: own})
        if self._private:
            done = tf.reduce_sum(state["privacy"][:, accounting.ROUNDS])
            leaves = len(self.layout.trainable)
            inputs = inputs._replace(keys=keys.draw_keys(self._private, leaves, done))
            ledger = accounting.charged(state["privacy"], self._private, accounting.Sampling(), OPS)
            ledger = with_open_length(ledger)
        if self._gathers:
            # One row of weight zero keeps every operation defined when no client reports.
            nobody = nests.map_leaves(lambda x: tf.zeros((1, *x.shape[1:]), x.dtype), aggregated[0])
            partial, dropped = self._fold(old, None, _joined(*aggregated[::-1], nobody))
        else:
            partial, dropped = aggregated
        outcome = fold.finish(inputs, partial)
        counts = outcome.counts
        measurements = {
            name: value.positions[value.chosen & counts] if isinstance(value, Selection) else value
            for name, value in outcome.measurements.items()
        }
        measurements = with_free_names(measurements, ("skipped", "dropped").__contains__)
        measurements |= {"skipped": ~counts} | ({} if self._private else {"dropped": dropped})
        new = either(counts, as_tensors(outcome.channels[TRAINABLE].aggregator_state), old)
        return Finished(outcome, self._with_ledger(new, ledger), as_tensors(measurements))

    def _fold(self, state: Nest, partial: Nest, sent: Sent) -> tuple[Nest, Array]:
        """The partial result with these stacked clients, and how many of them were not finite."""
        weights = sent.weight
        is_valid = OPS.all(OPS.isfinite(weights) & (weights >= 0))
        weights = OPS.guarded(weights, is_valid, "a client's weight is negative or not finite")
        channels = {c.name: x for c, x in zip(self.fold.channels, sent.channels, strict=True)}
        clients = Contributions(channels, weights, OPS.positions(weights))
        partial, findings = self.fold.add(self._for_deltas(state), partial, clients, screen=True)
        return partial, OPS.count((weights > 0) & ~findings.sound)

    def _for_deltas(self, state: Nest) -> ServerInputs:
        """The clients send deltas, so all that they need of the server is the rule's state."""
        channels = {channel.name: ChannelState(None) for channel in self.fold.channels}
        return ServerInputs(channels | {TRAINABLE: ChannelState(None, state)})

    def _no_sums(self) -> Nest:
        start = self.fold.start(self._for_deltas(as_tensors(self._first_rule_state)))
        return start, OPS.cast(0, dtypes.INT32)

    def _add(self, sums: Nest, client: tuple[Sent, Nest]) -> Nest:
        partial, dropped = self._fold(client[1], sums[0], _as_row(client[0]))
        return partial, sums[1] + dropped

    def _merge_sums(self, left: Nest, right: Nest) -> Nest:
        return self.fold.merge(left[0], right[0]), left[1] + right[1]

    def _no_clients(self) -> list[Sent]:
        specs = (OPS.working_specs(channel.specs) for channel in self.fold.channels)
        channels = [[no_rows(shape, dtype) for dtype, shape in own] for own in specs]
        return [Sent(channels, no_rows((), self.fold.dtype))] * (len(_LEVEL_SIZES) + 1)

    def _gather(self, levels: list[Sent], client: Sent) -> list[Sent]:
        levels, empty = [_joined(levels[0], _as_row(client)), *levels[1:]], self._no_clients()[0]
        for index, size in enumerate(_LEVEL_SIZES):
            lower, upper = levels[index : index + 2]
            levels[index : index + 2] = tf.cond(
                tf.shape(lower.weight)[0] >= size,
                lambda lower=lower, upper=upper: (empty, _joined(upper, lower)),
                lambda lower=lower, upper=upper: (lower, upper),
            )
        return levels

    def _rule_state(self, state: Nest) -> Nest:
        return state["rule"] if self._private else state

    def _with_ledger(self, state: Nest, ledger: Array) -> Nest:
        return collections.OrderedDict(privacy=ledger, rule=state) if self._private else state


def either(condition: Array, new: Nest, old: Nest) -> Nest:
    """`new` if the condition holds, else the values of `old` in the containers of `new`."""
    found, structure = nests.flatten(new)
    if not found:
        return new
    return structure.unflatten(tf.cond(condition, lambda: found, lambda: nests.leaves_of(old)))


def _as_row(sent: Sent) -> Sent:
    return nests.map_leaves(lambda leaf: leaf[np.newaxis], sent)


def _joined(*parts: Sent) -> Sent:
    return nests.map_leaves(lambda *leaves: tf.concat(leaves, 0), *parts)


def _merge_levels(left: list[Sent], right: list[Sent]) -> list[Sent]:
    """The highest level holds the earliest clients."""
    return [*right[:-1], _joined(*left[::-1], right[-1])]
