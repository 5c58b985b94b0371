"""What an attack is, and how it gets in front of a rule."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple

import attrs
import numpy as np

from fedstate.backends import Array, Backend, Nest, draws
from fedstate.backends.kernels import Rows
from fedstate.folds.aggregator import Aggregator, Context, Result
from fedstate.folds.cohort import Cohort
from fedstate.folds.wrapping import CohortWrapper, Wrapper, cohort_for
from fedstate.server.report import ClientId
from fedstate.server.updates import plain_id
from fedstate.settings import checked, instance


class Briefing(NamedTuple):
    """What attackers know as a round begins: by position who is hostile, a key, and a number."""

    hostile: Array
    key: Array
    strength: Array


def _ids(name: str, value: Iterable[ClientId]) -> tuple[ClientId, ...]:
    if isinstance(value, (str, bytes)) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list of client ids, found {value!r}")
    return tuple(sorted(set(map(plain_id, value)), key=repr))


@attrs.frozen
class Attack:
    """The clients with `ids` train on other labels, or send other trainable deltas."""

    ids: tuple[ClientId, ...] = checked(_ids)
    # Whether `deltas` needs all of a round's clients at once.
    is_informed: ClassVar[bool] = False

    def labels(self, labels: np.ndarray, known: np.ndarray | None) -> np.ndarray:
        """A hostile client's. `known` has those of all clients, if they are in memory."""
        return labels

    def deltas(self, context: Context, cohort: Cohort, hostile: Array) -> Rows:
        """What the rows in `hostile` send, in arrays that broadcast to the cohort's."""
        return cohort.deltas

    def strength(self, clients: int, attackers: int) -> float:
        """`Briefing.strength`, which `deltas` finds in `context.extras`."""
        return 0.0

    def before(self, rule: Aggregator) -> Aggregator:
        """The rule as it runs under this attack, with the same state."""
        if type(self).deltas is Attack.deltas:
            return rule
        return _HeldAttack(rule, self) if self.is_informed else _StreamedAttack(rule, self)

    def briefing(self, ids: Sequence[ClientId], rows: int, seed: int, round_num: int) -> Briefing:
        """For a cohort with these ids, padded to `rows` so that few sizes are compiled."""
        hostile, own = np.zeros(rows, bool), set(self.ids)
        hostile[: len(ids)] = [client in own for client in ids]
        strength = self.strength(len(ids), int(hostile.sum()))
        return Briefing(hostile, draws.key_of(seed, round_num), np.asarray(strength, np.float32))


@attrs.frozen
class _Attacked(Wrapper):
    attack: Attack = checked(instance, Attack, "fs.attacks.alie(ids)")

    def state(self, own: dict[str, Array], inner: Nest) -> Nest:
        return inner

    def inside(self, context: Context) -> Context:
        return context

    def attacked(self, context: Context, cohort: Cohort) -> Cohort:
        ops = context.ops
        hostile = cohort.present & ops.take(context.extras.hostile, cohort.positions, axis=0)
        pairs = zip(self.attack.deltas(context, cohort, hostile), cohort.deltas, strict=True)
        deltas = [ops.where(ops.along_rows(hostile, own), _finite(ops, x), own) for x, own in pairs]
        return cohort_for(self.inner, context, cohort, deltas)


@attrs.frozen
class _StreamedAttack(_Attacked):
    @property
    def holds_cohort(self) -> bool:
        return self.inner.holds_cohort

    def start(self, context: Context) -> Nest:
        return self.inner.start(context)

    def add(self, context: Context, partial: Nest, cohort: Cohort) -> Nest:
        return self.inner.add(context, partial, self.attacked(context, cohort))

    def merge(self, ops: Backend, left: Nest, right: Nest) -> Nest:
        return self.inner.merge(ops, left, right)

    def finish(self, context: Context, partial: Nest) -> Result:
        return self.inner.finish(context, partial)


@attrs.frozen
class _HeldAttack(_Attacked, CohortWrapper):
    def __attrs_post_init__(self) -> None:
        if self.private_rule:
            raise ValueError(
                f"under {type(self.attack).__name__} each honest client steers all attackers, "
                "which private_mean's guarantee does not cover; use sign_flip, gaussian or "
                "label_flip"
            )

    def combine(self, context: Context, cohort: Cohort) -> Result:
        return self.inner_result(context, self.attacked(context, cohort))


def _finite(ops: Backend, values: Array) -> Array:
    """An attacker sends nothing for which it would be dropped."""
    return ops.where(ops.isfinite(values), values, ops.cast(0, ops.dtype(values)))
