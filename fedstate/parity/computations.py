"""A model's predictions, its gradients and a whole round, each on one target of its framework."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedstate.backends import Nest
from fedstate.backends.compiled import CompiledBackend
from fedstate.data.arrays import UserData
from fedstate.data.examples import Reader
from fedstate.data.federated import FederatedData
from fedstate.models.base import Batch, Objective
from fedstate.models.frameworks import adapted, backend_for
from fedstate.models.intake import Intake, Piece
from fedstate.models.keras.packages import inputs_for
from fedstate.models.keras.patching import replaced
from fedstate.models.keras.private_copy import PrivateCopy
from fedstate.simulation.planning.devices import find_devices
from fedstate.simulation.planning.plan import Plan
from fedstate.simulation.simulation import Simulation
from fedstate.state import leaves, nests
from fedstate.state.containers import ModelWeights, variables_of
from fedstate.state.keras_internals import KerasModel, KerasObject, layers_of, without_cudnn

# Settings of Keras's layers under which they draw random numbers, as no two targets do alike.
_RANDOMNESS = ("rate", "dropout", "recurrent_dropout", "stddev")


class Target(NamedTuple):
    """`compile` is as in a `Plan`."""

    framework: str
    compile: Any
    device: str

    def __str__(self) -> str:
        mode = "uncompiled" if self.compile == "none" else self.compile
        return f"{self.framework}/{mode}/{self.device}"


class Task(NamedTuple):
    """What to compute: "predictions", "gradients" or "round", for which `options` are those of
    `Simulation`.
    """

    compute: str
    x: UserData
    y: UserData = None
    loss: KerasObject = None
    options: Any = None

    def run(self, model: KerasModel, target: Target) -> Nest:
        """A nest of NumPy arrays."""
        if self.compute == "round":
            result = self._round(model, target)
        else:
            ops = backend_for(model)
            debugging = ops.uncompiled() if target.compile == "none" else contextlib.nullcontext()
            with ops.on(find_devices(ops, target.device)[0]), debugging:
                compute = self._predictions if self.compute == "predictions" else self._gradients
                result = compute(ops, model, target)
        return nests.map_leaves(leaves.to_numpy, result)

    def _predictions(self, ops: CompiledBackend, model: KerasModel, target: Target) -> Nest:
        x = ops.as_arrays(inputs_for(ops, model, Reader("the data").arrays(self.x)))
        model = _built_copy(ops, model, x)
        has_cudnn = target.device == "gpu" and (ops.name == "jax" or target.compile != "xla")
        with replaced([] if has_cudnn else without_cudnn(layers_of(model))):
            return _compiled(ops, target, lambda x: model(x, training=False))(x)

    def _gradients(self, ops: CompiledBackend, model: KerasModel, target: Target) -> Nest:
        """Of the loss over all rows, in inference mode."""
        rows = Reader("the data").examples((self.x, self.y))
        data = FederatedData([None], [rows.rows], rows)
        pure = adapted(ops, find_devices(ops, target.device)[0], model, Objective(self.loss), data)
        staged, verify = Intake(pure, training=False).stage(data, [Piece(rows, 0)], rows.rows)
        verify()
        weights = ModelWeights.from_model(model)
        batch = Batch(staged, None, np.zeros(2, np.int32))
        arguments: Nest = ops.as_arrays((weights.trainable, weights.non_trainable, [], batch))
        with pure.in_use():
            function = functools.partial(pure.gradients, training=False)
            return _compiled(ops, target, lambda *inputs: function(*inputs)[0])(*arguments)

    def _round(self, model: KerasModel, target: Target) -> ModelWeights:
        data, options = self.x, dict(self.options or {})
        if not isinstance(data, FederatedData):
            rows = Reader("the data").examples((self.x, self.y))
            data = FederatedData.from_arrays(rows.x, rows.y, np.arange(rows.rows) % 2)
        plan = attrs.evolve(options.pop("plan", Plan()), compile=target.compile, workers=1)
        model = _built_copy(backend_for(model), model, data.sample.x)
        certain = [
            (layer, name, 0.0)
            for layer in layers_of(model)
            for name in _RANDOMNESS
            if type(layer).__module__.startswith(("keras.", "tf_keras."))
            and isinstance(vars(layer).get(name), float)
        ]
        with replaced(certain):
            sim = Simulation(model, self.loss, data, device=target.device, plan=plan, **options)
            state, report = sim.next(sim.initialize())
        if report.skipped or report.dropped:
            raise ValueError(
                report.skipped or f"clients {list(report.dropped)} gave NaN or infinity"
            )
        return state.model


def with_weights(model: KerasModel, weights: ModelWeights | None) -> KerasModel:
    """A private copy of the model that has these weights, or else the model itself."""
    if weights is None:
        return model
    copy = PrivateCopy(model, nests.leaves_of(variables_of(model))).model
    weights.assign_weights_to(copy)
    return copy


def _built_copy(ops: CompiledBackend, model: KerasModel, x: Nest) -> KerasModel:
    """A copy that may be patched. It shares the model's variables, so the model must have them."""
    if not model.built:
        model(ops.as_arrays(inputs_for(ops, model, nests.map_leaves(leaves.to_numpy, x))))
    return PrivateCopy(model).model


def _compiled(
    ops: CompiledBackend, target: Target, function: Callable[..., Nest]
) -> Callable[..., Nest]:
    return (
        function if target.compile == "none" else ops.compile(function, xla=target.compile == "xla")
    )
