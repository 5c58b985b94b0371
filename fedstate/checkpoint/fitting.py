"""Gives a loaded value the containers and the kinds of array of another, its `like`."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Hashable, Mapping, Sequence

import attrs

from fedstate.backends import Nest
from fedstate.privacy import accounting
from fedstate.state import leaves, nests, slots
from fedstate.state.clients.states import ClientStates
from fedstate.state.containers import (
    ModelWeights,
    ServerState,
    as_lists,
    placed,
    with_client_states,
)
from fedstate.state.validation import Template

# What the state of `fedstate.tff.optimizer` holds beside its slots, and lacks in files of 0.2.0.
NEWER_HYPERPARAMETERS = ("beta_1", "beta_2", "epsilon", "momentum")


def fitted(value: Nest, like: Nest, subject: str) -> Nest:
    """Raises `WeightMismatchError`, which opens with `subject`, unless `value` fits `like`."""
    if not (isinstance(like, ServerState) and isinstance(value, ServerState)):
        return _matched(value, like, subject)
    clients = value.client_states
    if clients or like.client_states:
        value, like = (with_client_states(state, ClientStates()) for state in (value, like))
        return with_client_states(fitted(value, like, subject), clients)
    # These two are records of the past, which `like` cannot know the form of.
    like = attrs.evolve(like, round_num=value.round_num)
    if accounting.has_ledger(like) and accounting.has_ledger(value):
        like = accounting.with_ledger(like, accounting.ledger_of(value))
    _add_hyperparameters(value, like)
    if isinstance(value.model, ModelWeights) and isinstance(like.model, ModelWeights):
        value = slots.in_places(value, like.model.places, subject)
        saved, wanted = (nests.flatten(state.model.trainable)[1] for state in (value, like))
        if not (wanted.type is list and wanted.is_one_level()):
            Template(like.model, "model").match(value.model, subject)
            value = slots.in_order(value, _sources(saved, wanted))
        if like.model.places is None and value.model.places and as_lists(like.model) is like.model:
            like = attrs.evolve(like, model=placed(copy.copy(like.model), value.model.places))
    own = slots.with_masters(value.optimizer_state, like.optimizer_state)
    return _matched(attrs.evolve(value, optimizer_state=own), like, subject)


def _matched(value: Nest, like: Nest, subject: str) -> Nest:
    template = Template(like)
    arrays = template.match(value, subject, refuse_nan=True)
    return nests.map_leaves(leaves.freeze, template.build(arrays))


def _add_hyperparameters(state: ServerState, like: ServerState) -> None:
    """Migrates a loaded state of `fedstate.tff.optimizer` from 0.2.0, by the settings of `like`."""

    def has_slots(nest: Nest) -> bool:
        return isinstance(nest, Mapping) and "slots" in nest

    def adapters(own: ServerState) -> list[Nest]:
        """On the server, and in the state of TFF's client work."""
        parts = own.optimizer_state, own.model_broadcast_state
        found = nests.flatten(parts, lambda nest: has_slots(nest) or type(nest) is list)[0]
        return list(filter(has_slots, found))

    saved, wanted = adapters(state), adapters(like)
    if len(saved) == len(wanted):
        for old, new in zip(saved, wanted, strict=True):
            old.update({k: new[k] for k in NEWER_HYPERPARAMETERS if k in new and k not in old})
            old["slots"] = slots.with_masters(old["slots"], new["slots"])


def _sources(saved: nests.Structure, like: nests.Structure, first: int = 0) -> list[int]:
    """For each leaf of `like`, the index of the saved leaf that the validator matches with it."""
    if like.num_leaves < 2:
        return [first] * like.num_leaves
    starts = itertools.accumulate((child.num_leaves for child in saved.children()), initial=first)
    parts = list(zip(saved.children(), starts, strict=False))
    saved_keys, keys = _keys(saved), _keys(like)
    # A user's own class of mapping is saved as a dict, with its slots in that class's order.
    is_own_class = keys is not None and not (
        like.type in (dict, collections.defaultdict)
        or issubclass(like.type or dict, collections.OrderedDict)
        or nests.field_names(like.type or dict)
    )
    if saved_keys and keys and not (is_own_class and saved.type is dict):
        parts = list(map(dict(zip(saved_keys, parts, strict=True)).__getitem__, keys))
    pairs = zip(parts, like.children(), strict=True)
    return [place for (part, start), child in pairs for place in _sources(part, child, start)]


def _keys(structure: nests.Structure) -> Sequence[Hashable] | None:
    kind = structure.type or list
    return structure.entries() if issubclass(kind, Mapping) else nests.field_names(kind)
