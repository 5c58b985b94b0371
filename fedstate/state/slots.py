"""Keeps an optimizer's and a rule's arrays with their weights when those move or rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from fedstate.backends import Nest, dtypes
from fedstate.state import nests
from fedstate.state.containers import ModelWeights, ServerState, placed
from fedstate.state.places import Places
from fedstate.state.validation import Template, WeightMismatchError

# The key, in an optimizer's state, of the float32 copies of weights in half precision.
MASTERS = "master_weights"


def with_masters(state: Nest, like: Nest) -> Nest:
    """An optimizer's state from before there were masters, with blank ones if `like` has any."""
    needs = isinstance(like, Mapping) and MASTERS in like
    if not needs or not (isinstance(state, Mapping) or state == ()) or MASTERS in state:
        return state
    blank = [np.zeros(spec.shape, spec.dtype) for spec in Template(like[MASTERS]).specs]
    return dict(sorted({**dict(state), MASTERS: blank}.items()))


class Resting(NamedTuple):
    """Of lists with an array for each of `shapes`, only the entries at `used` take part."""

    shapes: list[tuple[int, ...]]
    used: Sequence[int]

    def in_use(self, nest: Nest) -> Nest:
        found, structure = nests.flatten(nest, self._follows_weights)
        return structure.unflatten(
            type(x)(x[slot] for slot in self.used) if self._follows_weights(x) else x for x in found
        )

    def merged(self, old: Nest, new: Nest) -> Nest:
        """`new`, which has the form of `in_use(old)`, with the entries that rested."""
        (found, structure), fresh = (
            nests.flatten(old, self._follows_weights),
            iter(nests.leaves_of(new)),
        )

        def renewed(part: Nest) -> Nest:
            if not self._follows_weights(part):
                return next(fresh)
            own = {slot: next(fresh) for slot in self.used}
            return type(part)(own.get(slot, x) for slot, x in enumerate(part))

        return structure.unflatten(map(renewed, found))

    def _follows_weights(self, nest: Nest) -> bool:
        is_list = type(nest) in (list, tuple)
        return is_list and [getattr(item, "shape", None) for item in nest] == self.shapes


def in_order(state: ServerState, order: Sequence[int]) -> ServerState:
    """For trainable leaves of which the i-th will be the present `order[i]`.

    An optimizer or a rule keeps lists with an array for each trainable float; those move too.
    """
    specs = Template(state.model.trainable).specs
    floats = [index for index, spec in enumerate(specs) if dtypes.is_float(spec.dtype)]
    slots = {leaf: slot for slot, leaf in enumerate(floats)}
    moved, shapes = [slots[i] for i in order if i in slots], [specs[i].shape for i in floats]

    reordered = Resting(shapes, moved).in_use
    return attrs.evolve(
        state,
        optimizer_state=reordered(state.optimizer_state),
        delta_aggregate_state=reordered(state.delta_aggregate_state),
    )


def in_places(state: ServerState, wanted: Places | None, subject: str) -> ServerState:
    """The state with its weights where `wanted` has them, if both sides know their places."""
    own = state.model.places
    if own is None or wanted is None or own == wanted or wanted.difference(own):
        return state
    if set(own.trainable) == set(wanted.trainable):
        indexes = {name: index for index, name in enumerate(own.trainable)}
        state = in_order(state, [indexes[name] for name in wanted.trainable])
    elif isinstance(state.optimizer_state, Mapping) and set(state.optimizer_state) == {MASTERS}:
        state = attrs.evolve(state, optimizer_state=())
    elif nests.leaves_of(state.optimizer_state):
        frozen = sorted(set(own.trainable) ^ set(wanted.trainable))
        raise WeightMismatchError(
            f"{subject}: {frozen[:5]} are frozen on one side only, so the optimizer's state is for "
            "other weights. Start it afresh, as sim.initialize(state.model) does."
        )
    weights = ModelWeights(**wanted.arranged(nests.leaves_of(state.model), own))
    return attrs.evolve(state, model=placed(weights, wanted))
