"""Our optimizers as TFF's."""

from __future__ import annotations

import collections
from typing import Any

import attrs
import tensorflow as tf
import tensorflow_federated as tff

from fedstate.backends import Array, dtypes
from fedstate.optimizers import Optimizer
from fedstate.settings import instance
from fedstate.tff.graphs import OPS, as_tensors


def optimizer(optimizer: Optimizer) -> Any:
    """The optimizer as a `tff.learning.optimizers.Optimizer`, for the server or for clients.

    A constant learning rate is the hyperparameter `learning_rate`. A function is given the number
    of steps so far, as a tensor; on the server that is the round.
    """
    return _Adapter(instance("optimizer", optimizer, Optimizer, "fs.optimizers.adam(0.1)"))


def rate_at(optimizer: Optimizer, round_num: Array) -> Array:
    """`Optimizer.rate_at` inside a graph, where Python's `if` on the round is converted."""
    rate = optimizer.learning_rate
    if callable(rate):
        return OPS.cast(tf.function(lambda number: rate(number))(round_num), dtypes.FLOAT32)
    return OPS.cast(rate, dtypes.FLOAT32)


@attrs.frozen(eq=False)
class _Adapter(tff.learning.optimizers.Optimizer):
    """Its state is ours, as `slots`, and either `learning_rate` or a count of `steps`."""

    inner: Optimizer

    def initialize(self, specs: Any) -> Any:
        slots = self.inner.initialize(OPS, list(map(OPS.spec, tf.nest.flatten(specs))))
        rate = self.inner.learning_rate
        # Plain numbers, since TFF makes federated values of the hyperparameters.
        own = {"steps": 0} if callable(rate) else {"learning_rate": rate}
        return collections.OrderedDict(sorted({"slots": as_tensors(slots), **own}.items()))

    @tf.autograph.experimental.do_not_convert
    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        tf.nest.assert_same_structure(weights, gradients, check_types=False)
        old, given = (
            list(map(tf.convert_to_tensor, tf.nest.flatten(weights))),
            tf.nest.flatten(gradients),
        )
        dense = [
            tf.zeros_like(w) if g is None else tf.ensure_shape(tf.convert_to_tensor(g), w.shape)
            for w, g in zip(old, given, strict=True)
        ]
        state = dict(state)
        if "steps" in state:
            rate, state["steps"] = rate_at(self.inner, state["steps"]), state["steps"] + 1
        else:
            rate = tf.convert_to_tensor(state["learning_rate"])
        state["slots"], new = self.inner.apply(OPS, state["slots"], old, dense, rate)
        new = [w if g is None else moved for w, g, moved in zip(old, given, new, strict=True)]
        return as_tensors(state), tf.nest.pack_sequence_as(weights, new)

    def get_hparams(self, state: Any) -> Any:
        rate = {"learning_rate": state["learning_rate"]} if "learning_rate" in state else {}
        return collections.OrderedDict(rate)

    def set_hparams(self, state: Any, hparams: Any) -> Any:
        return collections.OrderedDict((name, hparams.get(name, state[name])) for name in state)
