"""Replaces the weights in a state."""

from __future__ import annotations

from typing import Any

import attrs

from fedstate.state import leaves, nests
from fedstate.state.containers import ModelWeights, ServerState
from fedstate.state.validation import Template


def state_with_new_model_weights(
    server_state: ServerState, trainable_weights: Any, non_trainable_weights: Any
) -> ServerState:
    """Returns the state with copies of the new weights; all else stays.

    Nothing is cast, broadcast or truncated. Mappings match by key, and a list may fill an
    `OrderedDict`. The result keeps the state's own containers and kinds of array.

    Raises:
        WeightMismatchError: The weights differ from the state's in dtype, shape, length or
            structure, or hold NaN.
    """
    template = model_template(server_state)
    arrays = template.match(
        ModelWeights(trainable_weights, non_trainable_weights),
        "the new weights do not fit the state",
        refuse_nan=True,
    )
    model = nests.map_leaves(leaves.freeze, template.build(map(leaves.snapshot, arrays)))
    return attrs.evolve(server_state, model=model)


def model_template(state: Any) -> Template:
    """The template of a state's weights, with a clear error for what is no state."""
    if not isinstance(state, ServerState):
        raise TypeError(f"expected a ServerState, found {type(state).__name__}")
    if not isinstance(state.model, ModelWeights):
        raise TypeError(f"the state's model must be ModelWeights, not {type(state.model).__name__}")
    return Template(state.model)
