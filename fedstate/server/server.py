"""The server: any aggregator with any optimizer."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Literal

import attrs

from fedstate import aggregators, optimizers
from fedstate.backends import NUMPY, without_autograph
from fedstate.privacy import accounting
from fedstate.server.admission import Admission, Policy
from fedstate.server.channels import first_rule_state
from fedstate.server.feeding import Feeder, refuse_one_module
from fedstate.server.layout import TRAINABLE, Layout
from fedstate.server.open_round import OpenRound
from fedstate.server.report import Report
from fedstate.server.transition import Transition, beside
from fedstate.server.updates import ClientUpdate, by_id
from fedstate.settings import checked, flag, instance, real, whole
from fedstate.state import leaves, nests
from fedstate.state.containers import ModelWeights, ServerState
from fedstate.state.swap import model_template
from fedstate.state.validation import Template

_AGGREGATOR_HINT = "fs.aggregators.mean() (an optimizer goes in optimizer=)"


@attrs.frozen
class Server:
    """Advances a `ServerState` by the clients' updates. It holds no state of its own.

    Attributes:
        aggregator: Combines the clients' deltas, which are client minus server.
        optimizer: Takes the negated result as its gradient. The default makes FedAvg.
        on_mismatch: Whether a malformed update raises or is dropped, in `next`.
        max_staleness: A delta that is more rounds old is dropped.
        staleness_exponent: One that is t rounds old is scaled by (1 + t) ** -exponent.
    """

    aggregator: aggregators.Aggregator = checked(
        instance, aggregators.Aggregator, _AGGREGATOR_HINT, default=aggregators.mean()
    )
    optimizer: optimizers.Optimizer = checked(
        optimizers.valid_optimizer, "fs.optimizers.sgd(1.0)", default=optimizers.sgd(1.0)
    )
    on_mismatch: Literal["raise", "drop"] = attrs.field(
        default="raise", validator=attrs.validators.in_(("raise", "drop"))
    )
    max_staleness: int = checked(whole, default=0, kw_only=True)
    staleness_exponent: float = checked(real, default=0.5, kw_only=True)

    def initialize(self, weights: ModelWeights) -> ServerState:
        """The state before the first round, with a copy of `weights`."""
        instance("weights", weights, ModelWeights, "fs.ModelWeights.from_model(model)")
        Template(weights).match(weights, "the weights cannot start a run", refuse_nan=True)
        self._refuse_trained_statistics(weights)
        found, structure = nests.flatten(weights)
        model = structure.unflatten(leaves.snapshots(found))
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
            WeightMismatchError: An update does not fit the model.
            ValueError: A weight is negative or not finite, or a client id is repeated. With
                `on_mismatch="drop"`, no update raises.
        """
        admission, feeder, sampling = self._begun(state, fixed_size, self.on_mismatch == "raise")
        if isinstance(updates, (list, tuple)):
            arrivals = [*filter(None, map(admission.admit, by_id(updates)))]
            ids = [admission.ids[one.position] for one in arrivals]
            refuse_one_module([one.arrays for one in arrivals], feeder.layout, ids)
            verdict = feeder.all_at_once(arrivals)
        else:
            verdict = feeder.one_by_one(filter(None, map(admission.admit, updates)))
        return admission.conclude(verdict, sampling)

    def open(self, state: ServerState, *, fixed_size: bool = False) -> OpenRound:
        """A round to `add` updates to, from any thread, and then to `close`.

        It drops every bad update, whatever `on_mismatch` says. `fixed_size` is as for `next`.
        """
        return OpenRound(*self._begun(state, fixed_size, raises=False))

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

    def _refuse_trained_statistics(self, weights: ModelWeights) -> None:
        """As in a whole `state_dict`. An optimizer could make such a variance negative."""
        names = weights.trainable if isinstance(weights.trainable, Mapping) else ()
        found = [name for name in names if str(name).rpartition(".")[2] == "running_var"]
        if found and self.optimizer != optimizers.sgd(1.0):
            raise ValueError(
                f"{found[0]!r} is a BatchNorm statistic among the trainable weights, and would "
                "pass the optimizer. fs.ModelWeights.from_model(module) sets buffers apart."
            )

    def _begun(
        self, state: ServerState, fixed_size: bool, raises: bool
    ) -> tuple[Admission, Feeder, accounting.Sampling]:
        transition = Transition(state, self.aggregator, self.optimizer)
        return (
            Admission(transition, Policy(raises, self.max_staleness, self.staleness_exponent)),
            Feeder(transition.layout, self.aggregator, self.optimizer, transition.inputs),
            accounting.Sampling(fixed_size=flag("fixed_size", fixed_size)),
        )
