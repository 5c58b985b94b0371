"""A plain JAX function and its parameters, as from Flax or Equinox."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import attrs
import numpy as np

from fedstate.backends import Array, Nest, dtypes
from fedstate.backends.compiled import GraphBackend
from fedstate.data import narrowing
from fedstate.data.examples import Examples
from fedstate.fingerprints.details import Details, details_of
from fedstate.models.base import Batch, Execution, Objective, Step, Traits
from fedstate.models.plain import PlainModel
from fedstate.settings import import_extra
from fedstate.state import leaves, nests
from fedstate.state.containers import ModelWeights, placed
from fedstate.state.places import Places
from fedstate.state.validation import Template


@attrs.frozen(eq=False)
class JaxFunction:
    """What `from_jax` gives.

    Attributes:
        apply: The function.
        weights: The arrays among its parameters, named by their paths. All floats train.
    """

    apply: Callable[[Nest, Nest, Array], Nest]
    weights: ModelWeights
    _structure: Nest = attrs.field(repr=False)
    # For each leaf of the parameters, its index among the weights, or else a list of itself.
    _sources: list[Nest] = attrs.field(repr=False)

    def params_of(self, weights: ModelWeights) -> Nest:
        """The weights, such as `state.model`, in the form of the given parameters."""
        return self.with_arrays(Template(self.weights).match(weights, "they do not fit the model"))

    @property
    def settings(self) -> list[Nest]:
        """The parameters that are no arrays, such as Equinox's rate of dropout."""
        return [x for x in self._sources if type(x) is not int]

    def with_arrays(self, arrays: list[Array]) -> Nest:
        return self._structure.unflatten(
            arrays[x] if type(x) is int else x[0] for x in self._sources
        )


def from_jax(apply: Callable[[Nest, Nest, Array], Nest], params: Nest) -> JaxFunction:
    """A model for `Simulation`, whose loss gives a value for each row.

    Args:
        apply: `apply(params, x, key)` gives a batch's outputs. `key` is None outside training.
        params: Any pytree. Its arrays of floats train, and what is no array stays as it is.
    """
    if not callable(apply):
        raise TypeError(
            f"apply must be a function of params, x and a key, found {type(apply).__name__}"
        )
    jax = _jax()
    paths, structure = jax.tree_util.tree_flatten_with_path(params)
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in paths]
    # As `jax.jit` would, it narrows float64 unless JAX has that.
    arrays = {
        place: np.array(jax.numpy.asarray(leaf))
        for place, (_, leaf) in enumerate(paths)
        if isinstance(leaf, (np.ndarray, jax.Array)) and jax.numpy.issubdtype(leaf.dtype, np.number)
    }
    parts = [
        [i for i, x in arrays.items() if dtypes.is_float(x.dtype) == side] for side in (True, False)
    ]
    if not parts[0]:
        raise ValueError("params has no arrays of floats")
    weights = ModelWeights(*([leaves.freeze(arrays[i]) for i in part] for part in parts))
    places = Places(*(tuple(names[i] for i in part) for part in parts))
    indexes = {place: index for index, place in enumerate(parts[0] + parts[1])}
    sources = [indexes.get(place, [leaf]) for place, (_, leaf) in enumerate(paths)]
    is_named = len(set(places.names)) == len(places.names)
    return JaxFunction(apply, placed(weights, places if is_named else None), structure, sources)


class JaxAdapter(PlainModel):
    ops: GraphBackend

    def __init__(
        self, ops: GraphBackend, model: JaxFunction, objective: Objective, sample: Examples
    ) -> None:
        self.ops, self._model, self._loss = ops, model, objective.loss
        self.template, self._converts_convolutions = Template(model.weights), False
        self.float_dtype = max(x.dtype for x in ops.working_specs(self.template.specs) if x.size)
        self.take_objective(objective)
        sample = narrowing.for_device(ops, self.float_dtype, sample)
        pair, pooling = nests.map_leaves(lambda x: np.concatenate([x, x]), sample), []
        # As arguments: a compiler would take long over weights that are constants.
        self._own = ops.as_arrays((model.weights.trainable, model.weights.non_trainable))
        self._probe = ops.compile(lambda own, x: self.forward(*own, x, np.zeros(2, np.int32))[0])  # type: ignore[call-arg]

        def inspected(own: Nest, examples: Examples) -> Array:
            outputs, _ = self.forward(own[0], own[1], examples.x, np.zeros(2, np.int32))
            is_by_row = self._loss(outputs, examples.y).shape[:1] == (2,)
            pooling.append(self.what_pools(outputs, examples.y) if is_by_row else "the loss")
            return outputs

        program, mixes = str(_jax().make_jaxpr(inspected)(self._own, pair)), self.mixes_rows(sample)
        convolves = "conv_general_dilated" in program
        self.traits = Traits(
            bytes_per_row=ops.trace(inspected, self._own, pair).intermediate_bytes // 2,
            mixes_rows="the model" if mixes else pooling[0],
            layers_mix_rows=mixes,
            convolves=convolves,
            is_dense=not convolves,
            uses_float16=":f16[" in program,
        )

    def forward(
        self, trainable: list[Array], non_trainable: list[Array], x: Nest, seed: Array
    ) -> tuple[Nest, list[Array]]:
        key = None
        if seed is not None:
            key = _jax().random.wrap_key_data(
                self.ops.cast(seed, np.dtype("u4")), impl="threefry2x32"
            )
        params = self._model.with_arrays([*trainable, *non_trainable])
        return self._model.apply(params, x, key), non_trainable

    def loss(self, outputs: Nest, examples: Examples, present: Array) -> Array:
        return self.mean(self._loss(outputs, examples.y), examples, present)

    def probe(self, x: Nest) -> Nest:
        return self._probe(self._own, x)

    def adapt(self, execution: Execution) -> None:
        is_alone = execution.device_kind == "cpu" and not execution.vectorized
        self._converts_convolutions = execution.xla and is_alone and self.traits.convolves

    def gradients(
        self,
        trainable: list[Array],
        non_trainable: list[Array],
        totals: list[Array],
        batch: Batch,
        loss_scale: Array = 1.0,
        training: bool = True,
    ) -> tuple[list[Array], Step]:
        from fedstate.backends.jax.convolutions import with_fast_convolutions

        def stock() -> tuple[list[Array], Step]:
            return PlainModel.gradients(
                self, trainable, non_trainable, totals, batch, loss_scale, training
            )

        return with_fast_convolutions(stock) if self._converts_convolutions else stock()

    def outline(self) -> dict[str, Nest]:
        return {"model": (self.names, list(map(str, self.template.specs))), "loss": self._loss}

    def details(self, settings: dict[str, object]) -> Details:
        model = self._model.apply, self._model.settings
        return details_of({"model": model, "loss": self._loss, **settings})


def _jax() -> ModuleType:
    return import_extra("jax", "jax")
