"""Finds a model's leaves by the names that a client's weights would give them."""

from __future__ import annotations

import collections

from fedstate.state import nests
from fedstate.state.containers import ModelWeights


def indexes_by_name(weights: ModelWeights) -> dict[str, int]:
    """Their own names first. Then those of the trainable nest alone, and of plain lists, which may
    fill a list, a tuple or an `OrderedDict`, as in a swap.
    """
    indexes: dict[str, int] = {}
    for named in (weights, ModelWeights(weights.trainable)):
        indexes |= {name: index for index, name in enumerate(named.names) if name not in indexes}
    first = 0
    for field, part in (("trainable", weights.trainable), ("non_trainable", weights.non_trainable)):
        structure = nests.flatten(part)[1]
        if isinstance(part, (list, tuple, collections.OrderedDict)) and structure.is_one_level():
            for place in range(structure.num_leaves):
                indexes.setdefault(f"{field}/{place}", first + place)
        first += structure.num_leaves
    return indexes
