"""Rules that change a cohort and hand it to another rule."""

from __future__ import annotations

import abc
from typing import Literal

import attrs

from fedstate.backends import Array, Nest
from fedstate.backends.kernels import Rows
from fedstate.backends.tiles import Spec
from fedstate.folds.aggregator import (
    Aggregator,
    Context,
    PrivateRule,
    Result,
    WholeCohort,
    with_inner,
)
from fedstate.folds.cohort import Cohort, Selection, l2_norms, unknown_norms
from fedstate.settings import checked, instance


@attrs.frozen
class Wrapper(Aggregator):
    """Its state is a dict of its own arrays, with that of `inner` as "inner" if there is one."""

    inner: Aggregator = checked(instance, Aggregator, "fs.aggregators.mean()")

    @property
    def min_clients(self) -> int:
        return self.inner.min_clients

    @property
    def needs_host(self) -> bool:
        return self.inner.needs_host

    @property
    def private_rule(self) -> PrivateRule | None:
        return self.inner.private_rule

    @property
    def for_non_trainable(self) -> Literal["kept", "median"]:
        return "kept" if self.inner.for_non_trainable == "kept" else "median"

    def own_state(self) -> dict[str, Array]:
        return {}

    def initialize(self) -> Nest:
        return self.state(self.own_state(), self.inner.initialize())

    def initialize_for(self, leaves: tuple[Spec, ...]) -> Nest:
        return self.state(self.own_state(), self.inner.initialize_for(leaves))

    def state(self, own: dict[str, Array], inner: Nest) -> Nest:
        is_stateless = isinstance(inner, tuple) and not inner
        return (own if is_stateless else {**own, "inner": inner}) or ()

    def inside(self, context: Context) -> Context:
        return context._replace(state=dict(context.state).get("inner", ()))


@attrs.frozen
class CohortWrapper(Wrapper, WholeCohort):
    """One that needs all clients at once."""

    def __attrs_post_init__(self) -> None:
        if self.private_rule:
            raise ValueError(
                f"{type(self).__name__} lets one client change the others' deltas, so private_mean "
                "inside it would have no guarantee"
            )

    @abc.abstractmethod
    def combine(self, context: Context, cohort: Cohort) -> Result:
        """It calls `inner_result`."""

    def inner_result(self, context: Context, cohort: Cohort) -> Result:
        named: dict[str, Selection] = {}
        inside = self.inside(context)._replace(named=named)
        result = self.inner.finish(inside, self.inner.add(inside, self.inner.start(inside), cohort))
        measurements = with_inner(named, dict(result.measurements))
        return Result(result.delta, self.state({}, result.state), measurements)


def cohort_for(rule: Aggregator, context: Context, like: Cohort, deltas: Rows) -> Cohort:
    """New deltas in the places of `like`, with their norms if the rule needs them."""
    if rule.reveals_non_finite:
        return like._replace(deltas=deltas, norms=unknown_norms(like.weights))
    return like._replace(deltas=deltas, norms=l2_norms(context.ops, deltas, like.weights)[0])
