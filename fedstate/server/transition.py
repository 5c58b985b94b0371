"""From a state to a round's inputs, and from the round's verdict to the next state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from absl import logging

from fedstate.backends import NUMPY, Array, Nest, backend_of
from fedstate.backends.cpu.host_leaves import are_numpy
from fedstate.folds.aggregator import Aggregator
from fedstate.folds.cohort import Selection
from fedstate.optimizers import Optimizer
from fedstate.privacy import accounting
from fedstate.server.channels import ChannelState, ServerInputs, first_rule_state
from fedstate.server.driver import NOT_FINITE, Verdict
from fedstate.server.feeding import refuse_traced
from fedstate.server.layout import TRAINABLE, Layout
from fedstate.server.report import ClientId, Measurement, Report
from fedstate.state import leaves, nests
from fedstate.state.clients.states import FINE_TUNED
from fedstate.state.containers import ServerState, of_own_arrays
from fedstate.state.slots import Resting, with_masters
from fedstate.state.swap import model_template
from fedstate.state.validation import Template

# The clients' ids, by position.
Ids = Sequence[ClientId] | Mapping[int, ClientId]


class Transition:
    """Checks a state against the rules, before any client is read or trained.

    `layout` may leave out leaves that no client changes or sends.

    Attributes:
        inputs: What the server brings to the round.
    """

    def __init__(
        self,
        state: ServerState,
        aggregator: Aggregator,
        optimizer: Optimizer,
        layout: Layout | None = None,
    ) -> None:
        self.template = model_template(state)
        whole = Layout.of_model(self.template)
        self.layout = layout or whole
        refuse_traced(self.template.arrays[:1])
        self.number = int(state.round_num)
        self._state, self._aggregator = state, aggregator
        values = self.layout.split(self.template.arrays)
        weights, rule_state = values[TRAINABLE], first_rule_state(aggregator, whole)
        if _has_leaves(rule_state):
            rule_state = _resumed(
                rule_state,
                accounting.rule_state_of(state),
                "delta_aggregate_state",
                lambda: f"the state does not fit {aggregator!r}",
            )
        first, found = optimizer.initialize(NUMPY, whole.trainable_specs), state.optimizer_state
        slots = _resumed(
            first,
            with_masters(found, first) if _has_leaves(found) else found,
            "optimizer_state",
            lambda: (
                f"the state does not fit {optimizer!r}; Server.reset_optimizer starts it afresh"
            ),
        )
        # The state has slots for all trainable weights. Those of personal ones rest.
        self._rule_state, self._slots, self._resting = rule_state, slots, None
        if len(weights) < len(whole.trainable):
            in_use = np.searchsorted(whole.trainable, self.layout.trainable).tolist()
            self._resting = Resting([spec.shape for spec in whole.trainable_specs], in_use)
            rule_state, slots = map(self._resting.in_use, (rule_state, slots))
        # Slots that lay elsewhere than a round leaves them would make JAX compile twice.
        slots = slots if are_numpy(weights) else beside(weights, slots)
        channels = {name: ChannelState(part) for name, part in values.items()}
        channels[TRAINABLE] = ChannelState(weights, rule_state, slots)
        self.inputs = inputs_of(channels, aggregator, optimizer, self.number)

    def conclude(
        self,
        verdict: Verdict,
        ids: Ids,
        dropped: Mapping[ClientId, str],
        sampling: accounting.Sampling,
    ) -> tuple[ServerState, Report]:
        """The next state and the report. A private round is charged, a skipped one too.

        Args:
            verdict: What the driver gave.
            ids: The clients' ids, by position.
            dropped: Clients that never reached the driver, with the reasons.
            sampling: How the cohort was drawn, for the privacy ledger.
        """
        old, own, number = self._state, self.inputs.channels[TRAINABLE], self.number + 1
        dropped = {**dropped, **{ids[position]: NOT_FINITE for position in sorted(verdict.dropped)}}
        log_dropped(self._aggregator, number, dropped)
        model, slots, rule_state = old.model, old.optimizer_state, self._rule_state
        measurements, memory, clients = {}, old.algorithm_state, old.client_states
        if (outcome := verdict.outcome) is None:
            logging.warning("Round %d was skipped: %s", number, verdict.skipped)
        else:
            before, new = self.layout.split(self.template.leaves), outcome.channels[TRAINABLE]
            values = {
                k: _frozen_like(before[k], c.values or []) for k, c in outcome.channels.items()
            }
            model = self.template.structure.unflatten(
                self.layout.replace(self.template.leaves, values)
            )
            slots = self._with_resting(self._slots, beside(own.values or (), new.optimizer_state))
            if outcome.algorithm_state:
                memory = nests.map_leaves(leaves.freeze, outcome.algorithm_state)
            # Copies that were tuned from the old weights would hide the new ones.
            clients = clients.without(FINE_TUNED) if clients else clients
            if _has_leaves(rule_state):
                rule_state = self._with_resting(
                    rule_state, nests.map_leaves(leaves.to_numpy, new.aggregator_state)
                )
            measurements = {k: _plain(v, ids) for k, v in outcome.measurements.items()}
        state = of_own_arrays(
            model,
            slots,
            rule_state,
            old.model_broadcast_state,
            _next(old.round_num),
            memory,
            clients,
        )
        if private := self._aggregator.private_rule:
            ledger = accounting.charged(accounting.ledger_of(old), private, sampling)
            state = accounting.with_ledger(state, ledger)
        return state, Report(number, dropped, verdict.skipped, measurements)

    def _with_resting(self, old: Nest, new: Nest) -> Nest:
        return new if self._resting is None else self._resting.merged(old, new)


def inputs_of(
    channels: dict[str, ChannelState], aggregator: Aggregator, optimizer: Optimizer, number: int
) -> ServerInputs:
    """With the rate of round `number`, and fresh keys."""
    private, count = aggregator.private_rule, len(channels[TRAINABLE].values or ())
    keys = private.draw_keys(count, number) if private else None
    return ServerInputs(channels, keys, np.asarray(optimizer.rate_at(number)))


def log_dropped(aggregator: Aggregator, round_num: int, dropped: Mapping[ClientId, str]) -> None:
    """Who was dropped is outside a privacy guarantee, so a private round logs nobody."""
    for client, reason in () if aggregator.private_rule else dropped.items():
        logging.warning("Round %d dropped client %r: %s", round_num, client, reason)


def beside(weights: Sequence[Array], optimizer_state: Nest) -> Nest:
    """The optimizer's state with each slot where its weight is."""

    def place(weight: Array, slot: Array) -> Array:
        ops = backend_of(weight)
        return leaves.freeze(
            ops.place_like(slot if backend_of(slot) is ops else leaves.to_numpy(slot), weight)
        )

    placed = {
        name: list(map(place, weights, part)) if isinstance(part, list) else leaves.to_numpy(part)
        for name, part in dict(optimizer_state).items()
    }
    return placed or ()


def _has_leaves(nest: Nest) -> bool:
    return not (type(nest) is tuple and not nest) and bool(nests.leaves_of(nest))


def _resumed(first: Nest, found: Nest, name: str, subject: Callable[[], str]) -> Nest:
    """`found` in the containers of `first`, or `first` for the empty default of a state."""
    if not _has_leaves(found):
        return first
    template = Template(first, name)
    return template.structure.unflatten(template.match(found, subject()))


def _frozen_like(models: Sequence[Nest], arrays: Sequence[Array]) -> list[Nest]:
    return list(map(leaves.freeze, map(leaves.like, models, arrays)))


def _next(round_num: Array) -> Array:
    """One more, as the same kind of number."""
    if type(round_num) is int:
        return round_num + 1
    dtype = leaves.spec_of(leaves.as_array(round_num)).dtype
    return leaves.like(round_num, np.asarray(int(round_num) + 1, dtype))


def _plain(measurement: Nest, ids: Ids) -> Measurement:
    if isinstance(measurement, Selection):
        positions, chosen = map(leaves.to_numpy, measurement)
        return [ids[position] for position in sorted(positions[chosen])]
    return leaves.to_numpy(measurement).tolist()
