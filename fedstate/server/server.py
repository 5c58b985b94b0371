"""The server: any aggregator with any optimizer."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from typing import Literal

import attrs

from fedstate import aggregators, optimizers
from fedstate.backends import NUMPY, Array, without_autograph
from fedstate.privacy import accounting
from fedstate.server.channels import first_rule_state
from fedstate.server.feeding import Arrival, Feeder, valid_weight
from fedstate.server.layout import TRAINABLE, Layout
from fedstate.server.report import ClientId, Report
from fedstate.server.transition import Transition, beside
from fedstate.settings import checked, flag, instance
from fedstate.state import leaves, nests
from fedstate.state.containers import ModelWeights, ServerState
from fedstate.state.swap import model_template
from fedstate.state.validation import Template, WeightMismatchError

_AGGREGATOR_HINT = "fs.aggregators.mean() (an optimizer goes in optimizer=)"


@attrs.frozen(eq=False)
class ClientUpdate:
    """What a client sends back. It is neither copied nor changed.

    Attributes:
        model: Its weights after training, not their difference from the server's.
        num_examples: Its weight in a mean. A client with none counts for nothing.
        client_id: Its name in reports; by default its position among the updates.
    """

    model: ModelWeights
    num_examples: float
    client_id: ClientId = None


@attrs.frozen
class Server:
    """Advances a `ServerState` by the clients' updates. It holds no state of its own.

    Attributes:
        aggregator: Combines the clients' deltas, which are client minus server.
        optimizer: Takes the negated result as its gradient. The default makes FedAvg.
        on_mismatch: Whether an update that does not fit the model raises or is dropped.
    """

    aggregator: aggregators.Aggregator = checked(
        instance, aggregators.Aggregator, _AGGREGATOR_HINT, default=aggregators.mean()
    )
    optimizer: optimizers.Optimizer = checked(
        instance, optimizers.Optimizer, "fs.optimizers.sgd(1.0)", default=optimizers.sgd(1.0)
    )
    on_mismatch: Literal["raise", "drop"] = attrs.field(
        default="raise", validator=attrs.validators.in_(("raise", "drop"))
    )

    def initialize(self, weights: ModelWeights) -> ServerState:
        """The state before the first round, with a copy of `weights`."""
        instance("weights", weights, ModelWeights, "fs.ModelWeights.from_model(model)")
        Template(weights).match(weights, "the weights cannot start a run", refuse_nan=True)
        model = nests.map_leaves(leaves.snapshot, weights)
        rule_state = first_rule_state(self.aggregator, Layout.of_model(Template(model)))
        state = ServerState(model, delta_aggregate_state=rule_state)
        if self.aggregator.private_rule:
            state = accounting.with_ledger(state, accounting.empty_ledger())
        return self.reset_optimizer(state)

    @without_autograph
    def next(
        self, state: ServerState, updates: Iterable[ClientUpdate], *, fixed_size: bool = False
    ) -> tuple[ServerState, Report]:
        """Runs one round. `state` and the updates stay as they are.

        A list or tuple is read where it lies. Any other iterable is read once, one update at a
        time, and may reuse an update's arrays for the next.

        Under `private_mean`, pass `fixed_size=True` if you sampled a set number of clients, so that
        one client's presence keeps another out. Such a round costs more privacy.

        Raises:
            WeightMismatchError: An update does not fit the model, unless those are dropped.
            ValueError: A weight is negative or not finite, or a client id is repeated.
        """
        transition = Transition(state, self.aggregator, self.optimizer)
        sampling = accounting.Sampling(fixed_size=flag("fixed_size", fixed_size))
        ids: dict[ClientId, None] = {}
        dropped: dict[ClientId, str] = {}
        arrivals = self._arrivals(transition.template, updates, ids, dropped)
        feeder = Feeder(transition.layout, self.aggregator, self.optimizer, transition.inputs)
        if isinstance(updates, (list, tuple)):
            verdict = feeder.all_at_once(list(arrivals))
        else:
            verdict = feeder.one_by_one(arrivals)
        return transition.conclude(verdict, list(ids), dropped, sampling)

    def reset_optimizer(self, state: ServerState) -> ServerState:
        """The state with this server's optimizer started afresh, as after a swap."""
        template = model_template(state)
        layout = Layout.of_model(template)
        first = self.optimizer.initialize(NUMPY, layout.trainable_specs)
        first = nests.map_leaves(NUMPY.snapshot, first)
        return attrs.evolve(
            state, optimizer_state=beside(layout.split(template.arrays)[TRAINABLE], first)
        )

    def epsilon(self, state: ServerState, delta: float) -> float:
        """The privacy that all rounds of `state` have spent, by its own record of them.

        It is infinite if any round ran without `private_mean`.
        """
        spent = accounting.spent(state, delta)
        if unrecorded := accounting.unrecorded(state):
            warnings.warn(f"{unrecorded} of the state's rounds were not private", stacklevel=2)
        elif accounting.ledger_of(state)[:, accounting.SEEDED].any():
            warnings.warn(
                "this epsilon is no guarantee: private_mean had a seed, so its noise is known",
                stacklevel=2,
            )
        return spent

    def _arrivals(
        self,
        template: Template,
        updates: Iterable[ClientUpdate],
        ids: dict[ClientId, None],
        dropped: dict[ClientId, str],
    ) -> Iterator[Arrival]:
        """The updates that fit and have examples. Fills in `ids` and `dropped` on the way."""
        for position, update in enumerate(updates):
            if not isinstance(update, ClientUpdate):
                raise TypeError(f"update {position} is no ClientUpdate but {type(update).__name__}")
            client = position if update.client_id is None else plain_id(update.client_id)
            if client in ids:
                raise ValueError(f"client id {client!r} is repeated")
            ids[client] = None
            weight = valid_weight(client, update.num_examples)
            try:
                arrays = template.match_plain(update.model) or template.match(
                    update.model, f"the update of client {client!r} does not fit the model"
                )
            except WeightMismatchError as error:
                if self.on_mismatch == "raise":
                    raise
                dropped[client] = str(error)
            else:
                if weight:
                    yield arrays, weight, position


def plain_id(client_id: Array) -> Array:
    """A NumPy scalar or a scalar tensor as the Python value that it holds."""
    if hasattr(client_id, "__array__") and (array := leaves.to_numpy(client_id)).ndim == 0:
        return client_id if array.dtype.kind in "mM" else array.item()
    return client_id
