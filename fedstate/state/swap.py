"""Replaces the weights in a state."""

from __future__ import annotations

import collections
import copy
import sys

import attrs

from fedstate.backends import Nest, without_autograph
from fedstate.state import leaves, nests
from fedstate.state.clients.states import FINE_TUNED, ClientStates
from fedstate.state.containers import ModelWeights, ServerState, names_in, placed
from fedstate.state.places import Places
from fedstate.state.validation import Template


@without_autograph
def state_with_new_model_weights(
    server_state: Nest, trainable_weights: Nest, non_trainable_weights: Nest
) -> Nest:
    """Returns the state with copies of the new weights. All else stays, but `fine_tune`'s copies.

    Nothing is cast, broadcast or truncated. Mappings match by key, and a list may fill an
    `OrderedDict`. The lists of weights that know their places match by those; other lists match by
    position. The result keeps the state's own containers and kinds of array. The state may
    also be a `tff.structure.Struct` of a `ServerState`, or TFF's `LearningAlgorithmState`.

    Raises:
        WeightMismatchError: The weights differ from the state's in dtype, shape, length or
            structure, or hold NaN.
    """
    if hasattr(server_state, "global_model_weights"):  # A LearningAlgorithmState of TFF.
        model = _swapped(
            Template(server_state.global_model_weights), trainable_weights, non_trainable_weights
        )
        return server_state._replace(global_model_weights=model)
    state = _from_struct(server_state)
    model = _swapped(model_template(state), trainable_weights, non_trainable_weights)
    clients = state.client_states
    # Copies that were tuned from the old weights would hide the new ones.
    clients = clients.without(FINE_TUNED) if isinstance(clients, ClientStates) else clients
    return attrs.evolve(state, model=model, client_states=clients)


def model_weights_of(state: Nest) -> ModelWeights:
    """The weights of a `ServerState`, of TFF's `LearningAlgorithmState` or of its older states."""
    state = _from_struct(state)
    weights = getattr(state, "global_model_weights", getattr(state, "model", None))
    if isinstance(weights, ModelWeights):
        return weights
    if isinstance(state, collections.OrderedDict) and "global_model_weights" in state:
        return ModelWeights(**state["global_model_weights"])
    if not (hasattr(weights, "trainable") and hasattr(weights, "non_trainable")):
        raise TypeError(f"expected a ServerState or a state of TFF, found {type(state).__name__}")
    parts = weights.trainable, weights.non_trainable  # type: ignore[union-attr]
    return ModelWeights(*map(_without_structs, parts))


def _swapped(template: Template, trainable: Nest, non_trainable: Nest) -> Nest:
    new = _without_structs(ModelWeights(trainable, non_trainable))
    theirs = names_in(trainable), names_in(non_trainable)
    if template.places and any(theirs):
        pairs = zip(theirs, template.places, strict=True)
        new = placed(
            ModelWeights(copy.copy(new.trainable), copy.copy(new.non_trainable)),
            Places(*(own if names is None else names for names, own in pairs)),
        )
    arrays = template.match(new, "the new weights do not fit the state", refuse_nan=True)
    return nests.map_leaves(leaves.freeze, template.build(map(leaves.snapshot, arrays)))


def _from_struct(state: Nest) -> Nest:
    """A `ServerState` in place of the `tff.structure.Struct` that was made of one."""
    plain = _without_structs(state)
    if plain is state or not isinstance(plain, collections.OrderedDict) or "model" not in plain:
        return plain
    model = plain["model"]
    model = ModelWeights(**model) if isinstance(model, collections.OrderedDict) else model
    return ServerState(**{**plain, "model": model})


def _without_structs(nest: Nest) -> Nest:
    """With an `OrderedDict` for each named `tff.structure.Struct`, and a list for each other."""
    structure = getattr(sys.modules.get("tensorflow_federated"), "structure", None)

    def convert(leaf: Nest) -> Nest:
        if structure is None or not isinstance(leaf, structure.Struct):
            return leaf
        items = [(name, _without_structs(item)) for name, item in structure.to_elements(leaf)]
        is_named = items and all(name is not None for name, _ in items)
        return collections.OrderedDict(items) if is_named else [item for _, item in items]

    has_structs = structure and any(isinstance(x, structure.Struct) for x in nests.leaves_of(nest))
    return nests.map_leaves(convert, nest) if has_structs else nest


def model_template(state: Nest) -> Template:
    """The template of a state's weights, with a clear error for what is no state."""
    if not isinstance(state, ServerState):
        raise TypeError(f"expected a ServerState, found {type(state).__name__}")
    if not isinstance(state.model, ModelWeights):
        raise TypeError(f"the state's model must be ModelWeights, not {type(state.model).__name__}")
    return Template(state.model)
