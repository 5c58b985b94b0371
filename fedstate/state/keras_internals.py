"""All that we use of Keras beyond its documented interface.

Tried with Keras 2.14, 3.12 and 3.16. tests/state/test_keras_internals.py has a test for each use.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from fedstate.backends import Array, Nest

# Keras's own objects, which have no types that hold for both Keras 2 and Keras 3.
KerasModel: TypeAlias = Any
Layer: TypeAlias = Any
Variable: TypeAlias = Any
# A loss, a metric or another such object, or its name, or the package `keras` itself.
KerasObject: TypeAlias = Any
# An object, the name of one of its attributes, and a value for that.
Change: TypeAlias = tuple[object, str, object]

# A layer's attributes that list its calls in every graph, those of other models too.
CALL_RECORDS = (
    "_inbound_nodes",
    "_outbound_nodes",
    "_inbound_nodes_value",
    "_outbound_nodes_value",
)
# Settings that Keras keeps under another name than its constructor's argument.
RENAMED_SETTINGS = ("fn", "fn_kwargs", "input_mean", "input_variance", "callable_losses")


class Call(NamedTuple):
    """One step of a functional model."""

    operation: Layer
    arguments: Nest
    outputs: Nest


def is_keras_3(layer: Layer) -> bool:
    return hasattr(layer, "stateless_call")


def is_layer(value: object) -> bool:
    return hasattr(type(value), "_flatten_layers")


def layers_of(model: KerasModel) -> list[Layer]:
    """A Keras model and all layers within it, or those that a TFF model holds."""
    parts = vars(model).values() if hasattr(model, "forward_pass") else [model]
    return [layer for part in parts if is_layer(part) for layer in part._flatten_layers()]


def children_of(layer: Layer) -> list[Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def variables_among(weights: Iterable[Variable]) -> list[Variable]:
    """Keras 2 lists an adapted vocabulary among the weights too."""
    return [weight for weight in weights if hasattr(weight, "dtype")]


def own_variables(layer: Layer) -> list[Variable]:
    """Not those of its children, and in an order that freezing does not change."""
    if is_keras_3(layer):
        return [*layer._trainable_variables, *layer._non_trainable_variables]
    return variables_among([*layer._trainable_weights, *layer._non_trainable_weights])


def calls_of(layer: Layer) -> list[Call]:
    """The steps of a functional model, in order. A `Sequential` has only its layers."""
    by_depth = {} if hasattr(layer, "add") else getattr(layer, "_nodes_by_depth", {})
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
    if is_keras_3(layer):
        return [Call(n.operation, (n.arguments.args, n.arguments.kwargs), n.outputs) for n in nodes]
    return [Call(node.layer, (node.call_args, node.call_kwargs), node.outputs) for node in nodes]


def is_part_of_a_model(value: object) -> bool:
    """Whether it is a step, an operation or a source of randomness, which a copy must not share."""
    kinds = ("Node", "Operation", "RandomGenerator")
    return any(k.__name__ in kinds and "keras" in k.__module__ for k in type(value).__mro__)


def copy_of_variable(variable: Variable) -> Variable:
    """A variable with the same value and settings, and memory of its own."""
    tf = sys.modules.get("tensorflow")
    if not (tf and isinstance(variable, tf.Variable)):
        new = object.__new__(type(variable))
        vars(new).update(vars(variable))
        if tf and isinstance(variable.value, tf.Variable):
            new._value = copy_of_variable(variable.value)
        return new
    # Keras 2 wraps a mixed-precision layer's variable in one that casts it when it is read.
    if (inner := getattr(variable, "_variable", None)) is not None:
        wrap = sys.modules[type(variable).__module__].create_autocast_variable
        return wrap(copy_of_variable(inner))
    options = {"constraint": variable.constraint, "name": variable.name.partition(":")[0]}
    return tf.Variable(variable.read_value(), variable.trainable, **options)


def unwrapped(loss: KerasObject) -> tuple[KerasObject, dict[str, KerasObject]]:
    """The function inside one of Keras's loss or metric objects, and its options."""
    return getattr(loss, "fn", getattr(loss, "_fn", loss)), getattr(loss, "_fn_kwargs", {})


def axes_of(layer: Layer) -> list[Nest]:
    """The settings that say along which axes a layer works."""
    return [getattr(layer, key, None) for key in ("axis", "axes", "_attention_axes")]


def restore_classes(parts: Sequence[Layer]) -> None:
    """Building a Keras 2 model in a graph, as TFF does, gives Keras's classes their version 1
    bases, under which earlier models fail. Each `__new__` puts the right ones back.
    """
    if parts and not is_keras_3(parts[0]) and sys.modules["tensorflow"].executing_eagerly():
        for kind in set(map(type, parts)):
            kind.__new__(kind)  # type: ignore[call-overload]


def without_cudnn(layers: Sequence[Layer]) -> list[Change]:
    """Makes LSTM and GRU layers use a kernel that runs anywhere."""
    switches = ("use_cudnn", "_could_use_gpu_kernel")
    return [(layer, name, False) for layer in layers for name in switches if hasattr(layer, name)]


# Keras 3.


def mask_of(array: Array) -> Array | None:
    from keras.src.backend.common import masking

    return masking.get_keras_mask(array)


def set_mask(array: Array, mask: Array) -> None:
    from keras.src.backend.common import masking

    masking.set_keras_mask(array, mask)


def global_seed() -> Variable:
    """What layers without a generator of their own draw from."""
    from keras.src.random import seed_generator

    return seed_generator.global_seed_generator().state


def with_moments(layer: Layer, wrapper: Callable[..., Nest]) -> Change:
    """Makes a BatchNorm layer get its mean and variance from `wrapper(stock, inputs, mask)`."""
    return layer, "_moments", functools.partial(wrapper, layer._moments)


# Keras 2.


def seeded(layers: Sequence[Layer], next_seed: Callable[[], Array]) -> list[Change]:
    """Makes dropout and noise depend on nothing but the seeds that `next_seed` gives."""
    settings = {"_built": True, "_rng_type": "stateless", "make_seed_for_stateless_op": next_seed}
    generators = [x._random_generator for x in layers if hasattr(x, "_random_generator")]
    return [(generator, *item) for generator in generators for item in settings.items()]


def autograph() -> contextlib.AbstractContextManager[object]:
    """Keras then converts the control flow of users' layers, losses and metrics, as in `fit`."""
    from tensorflow.python.autograph.core import ag_ctx

    return ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
