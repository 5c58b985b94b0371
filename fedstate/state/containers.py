"""`ModelWeights` and `ServerState`."""

from __future__ import annotations

import collections
import copy
import difflib
import weakref
from collections.abc import Collection, Sequence
from types import ModuleType

import attrs
import numpy as np
import wrapt

from fedstate.backends import Array, Nest, backend_of, without_autograph
from fedstate.state import leaves, nests
from fedstate.state.clients.states import ClientStates, as_client_states
from fedstate.state.keras_internals import (
    KerasModel,
    Layer,
    Variable,
    is_keras_3,
    is_layer,
    layers_of,
    restore_classes,
    variables_among,
)
from fedstate.state.keras_names import names_of
from fedstate.state.places import Places, within
from fedstate.state.torch_modules import is_module, tensors_of
from fedstate.state.validation import Template

# By the `id` of a list, the weights that hold it, so that the list alone still tells its places.
_HOLDERS: weakref.WeakValueDictionary[int, ModelWeights] = weakref.WeakValueDictionary()


# Without slots, for `_places`: as a field, TensorFlow, JAX and TFF would take it for data.
@attrs.frozen(eq=False, repr=False, slots=False)
class ModelWeights:
    """A model's weights: two nests of arrays. `weights[name]` gives one of them.

    Attributes:
        trainable: What gradients change.
        non_trainable: The rest, such as BatchNorm statistics and frozen layers.
    """

    trainable: Nest
    non_trainable: Nest = ()

    @classmethod
    @without_autograph
    def from_model(cls, model: KerasModel) -> ModelWeights:
        """Copies the weights of a built Keras 2, Keras 3 or TFF model into lists of NumPy arrays.

        They know which variable each entry is. Inside a TensorFlow graph they are tensors. A
        PyTorch module gives tensors on its device, under their `state_dict` names.
        """

        def copy(variable: Variable) -> Array:
            array = leaves.as_array(variable)
            ops = backend_of(array)
            is_kept = ops.is_traced(array) or is_module(model)
            return ops.snapshot(array) if is_kept else np.array(ops.to_numpy(array))

        weights: ModelWeights = nests.map_leaves(copy, variables_of(model))
        return weights

    @without_autograph
    def assign_weights_to(self, model: KerasModel, only: Collection[str] | None = None) -> None:
        """Sets every weight of a model, or raises `WeightMismatchError` and sets none.

        Weights that know their places reach their own variables, whatever is frozen. With `only`,
        a list of names of layers or of weights, the model's other weights stay and need not fit.
        """
        variables, subject = variables_of(model), "the weights do not fit the model"
        template, given = Template(variables), as_lists(self)
        if only is not None:
            layers = [only] if isinstance(only, str) else only
            names = within(variables.names, layers, "." if is_module(model) else "/")
            if given.places is None and not set(names) <= set(given.names):
                given = template.structure.unflatten(template.match(given, subject))
            template = Template({name: variables[name] for name in names}, "weights")
            given = {name: given[name] for name in names if name in given}  # type: ignore[assignment]
        arrays = template.match(given, subject, refuse_nan=True)
        copies = list(map(leaves.like, template.leaves, map(leaves.snapshot, arrays)))
        assign(model, template.leaves, copies)

    @property
    def places(self) -> Places | None:
        """Which variable each entry of the two lists is, if that is known."""
        own: Places | None = self.__dict__.get("_places")
        if own is None or (len(self.trainable), len(self.non_trainable)) != tuple(map(len, own)):
            return None
        return own

    @property
    def names(self) -> list[str]:
        """Of the trainable weights, then of the others; such as `head/kernel`.

        Weights that came from no model are named by their keys, or else as `trainable/0`.
        """
        if self.places is not None:
            return list(self.places.names)
        paths = nests.flatten(self)[1].paths()
        keys = [path[1:] if path[1:] and isinstance(path[1], str) else path for path in paths]
        return ["/".join(map(str, path)) for path in (keys if len({*keys}) == len(keys) else paths)]

    def __getitem__(self, name: str) -> Array:
        if name not in (names := self.names):
            close = difflib.get_close_matches(str(name), names, cutoff=0)
            raise KeyError(f"there is no weight {name!r}; the nearest names are {close}")
        return nests.leaves_of(self)[names.index(name)]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    # With `__getitem__` alone, Python would try to iterate by numbers.
    __iter__ = None

    def __repr__(self) -> str:
        parts = (
            f"trainable={_summary(self.trainable)}, non_trainable={_summary(self.non_trainable)}"
        )
        return f"ModelWeights({parts})"


def placed(weights: ModelWeights, places: Places | None) -> ModelWeights:
    """Tells new weights their places."""
    if places is not None:
        vars(weights)["_places"] = places
        _HOLDERS[id(weights.trainable)] = _HOLDERS[id(weights.non_trainable)] = weights
    return weights


def names_in(part: Nest) -> tuple[str, ...] | None:
    """The names of a list's entries, if it is one of the two of some weights that know them."""
    holder = _HOLDERS.get(id(part))
    if holder is None or holder.places is None:
        return None
    return holder.places[part is not holder.trainable]


nests.register(
    ModelWeights,
    lambda weights: ((weights.trainable, weights.non_trainable), weights.places, Places._fields),
    lambda places, parts: placed(ModelWeights(*parts), places),
)


def _detached(nest: Nest) -> Nest:
    """Copies the leaves that someone could still change. Placeholders pass through."""
    if type(nest) is int or (type(nest) is tuple and not nest):
        return nest
    found, structure = nests.flatten(nest)
    if not any(map(leaves.may_change, found)):
        return nest
    return structure.unflatten(leaves.snapshots(found, only_changing=True))


@attrs.frozen(eq=False, repr=False)
class ServerState:
    """All that a server carries from round to round. Its NumPy arrays are read-only.

    Attributes:
        model: The global `ModelWeights`.
        optimizer_state: The server optimizer's state.
        delta_aggregate_state: The aggregator's state, with the record of privacy spent.
        model_broadcast_state: The state of a TFF broadcast process.
        round_num: How many rounds have ended.
        algorithm_state: The server's part of an algorithm's memory, such as SCAFFOLD's control.
        client_states: A read-only mapping from a client's id to what it keeps.
    """

    model: ModelWeights = attrs.field(converter=_detached)
    optimizer_state: Nest = attrs.field(default=(), converter=_detached)
    delta_aggregate_state: Nest = attrs.field(default=(), converter=_detached)
    model_broadcast_state: Nest = attrs.field(default=(), converter=_detached)
    round_num: Array = attrs.field(default=0, converter=_detached)
    algorithm_state: Nest = attrs.field(default=(), converter=_detached)
    client_states: ClientStates = attrs.field(default=ClientStates(), converter=as_client_states)

    def __repr__(self) -> str:
        states = ("optimizer_state", "delta_aggregate_state", "model_broadcast_state")
        parts = "".join(f", {name}={_summary(getattr(self, name))}" for name in states)
        if nests.leaves_of(self.algorithm_state):
            parts += f", algorithm_state={_summary(self.algorithm_state)}"
        if isinstance(self.client_states, ClientStates) and self.client_states:
            parts += f", client_states={self.client_states!r}"
        model = repr(self.model) if isinstance(self.model, ModelWeights) else _summary(self.model)
        return f"ServerState(round_num={self.round_num}, model={model}{parts})"


def of_own_arrays(model: ModelWeights, *others: Nest) -> ServerState:
    """A state whose weights are read-only arrays of ours, and so need no look for a copy."""
    state = ServerState((), *others)
    object.__setattr__(state, "model", model)
    return state


def with_client_states(state: ServerState, clients: ClientStates) -> ServerState:
    """As `attrs.evolve`, without a new look at the arrays."""
    new = copy.copy(state)
    object.__setattr__(new, "client_states", clients)
    return new


def variables_of(model: KerasModel) -> ModelWeights:
    """The variables themselves, without the seeds and metrics that Keras keeps beside them."""
    if is_module(model):
        parts = tensors_of(model)[:2]
        return placed(ModelWeights(*([*x.values()] for x in parts)), Places(*map(tuple, parts)))
    if hasattr(model, "forward_pass"):  # A tff.learning.models.VariableModel.
        weights = ModelWeights(list(model.trainable_variables), list(model.non_trainable_variables))
        return _named(next(filter(is_layer, vars(model).values()), None), weights)
    if not hasattr(type(model), "trainable_weights"):
        raise TypeError(f"expected a Keras model or a PyTorch module, found {type(model).__name__}")
    if not model.built:
        raise ValueError(
            f"the model {model.name!r} has no weights yet: give it a keras.Input, "
            "or call it on a batch"
        )
    if not is_keras_3(model):
        restore_classes(layers_of(model))
    counters = {id(v) for metric in getattr(model, "metrics", ()) for v in metric.variables}
    non_trainable = [
        v for v in variables_among(model.non_trainable_weights) if id(v) not in counters
    ]
    return _named(model, ModelWeights(list(model.trainable_weights), non_trainable))


def _named(model: KerasModel, variables: ModelWeights) -> ModelWeights:
    first, everything = len(variables.trainable), variables.trainable + variables.non_trainable
    names = names_of(model, everything) if is_layer(model) else None
    is_known = names is not None and len(set(names)) == len(names)
    return placed(variables, Places(names[:first], names[first:]) if names and is_known else None)


@without_autograph
def assign(model: KerasModel, variables: Sequence[Variable], values: Sequence[Array]) -> None:
    """Sets some of the model's variables, unchecked."""
    for variable, value in zip(variables, values, strict=True):
        (variable.detach().copy_ if is_module(model) else variable.assign)(value)
    for layer in normalizers_of(model):
        if not backend_of(layer.mean).is_traced(layer.mean):
            copies = layer.mean, layer.variance
            layer.finalize_state()
            if not all(map(np.array_equal, copies, (layer.mean, layer.variance))):
                # Keras's compiled functions have the old copies as constants.
                model.train_function = model.test_function = model.predict_function = None


def normalizers_of(model: KerasModel) -> list[Layer]:
    """The `Normalization` layers that have weights. They compute from copies of those."""
    return [layer for layer in layers_of(model) if hasattr(layer, "adapt_mean")]


def as_lists(weights: ModelWeights) -> ModelWeights:
    """With a list for each `OrderedDict`, as a Keras model has its weights."""
    parts = weights.trainable, weights.non_trainable
    if not any(isinstance(part, collections.OrderedDict) for part in parts):
        return weights
    return ModelWeights(
        *([*p.values()] if isinstance(p, collections.OrderedDict) else p for p in parts)
    )


def _summary(nest: Nest) -> str:
    found = nests.leaves_of(nest)
    if not found:
        return "()"
    sizes: collections.Counter[str] = collections.Counter()
    for leaf in found:
        array = leaves.as_array(leaf)
        if array is None or None in (spec := leaves.spec_of(array)).shape:
            sizes[type(leaf).__name__] += 1
        else:
            sizes[str(spec).partition("[")[0]] += spec.size
    values = ", ".join(f"{size:,} {name}" for name, size in sizes.items())
    return f"<{len(found)} {'leaf' if len(found) == 1 else 'leaves'}: {values}>"


def _register_pytrees(jax: ModuleType) -> None:
    for kind in (ModelWeights, ServerState):
        jax.tree_util.register_dataclass(kind, nests.field_names(kind), [])
    jax.tree_util.register_pytree_node(
        ClientStates,
        lambda states: (list(states.values()), tuple(states)),
        lambda ids, values: ClientStates(zip(ids, values, strict=True)),
    )


# Runs now if JAX is already imported, and otherwise when it is.
wrapt.register_post_import_hook(_register_pytrees, "jax")
