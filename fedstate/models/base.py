"""What a simulation needs of a model, whatever its framework."""

from __future__ import annotations

import abc
import contextlib
from typing import NamedTuple, cast

import numpy as np

from fedstate import backends
from fedstate.backends import Array, Nest, dtypes
from fedstate.backends.compiled import CompiledBackend
from fedstate.data.examples import Columns, Examples
from fedstate.fingerprints.details import Details, details_of
from fedstate.models.label_rules import LabelRule
from fedstate.settings import instance
from fedstate.state import leaves, nests
from fedstate.state.containers import ModelWeights
from fedstate.state.places import within
from fedstate.state.validation import Template


class Objective(NamedTuple):
    """What is minimised and measured, in the terms of the model's framework."""

    loss: Nest
    loss_weights: Nest = None
    metrics: Nest = None
    weighted_metrics: Nest = None


class Batch(NamedTuple):
    """Rows for one step. `present` marks the real ones, and is None if none is padding.

    With `sizes`, of which their number is one, the loss and the metrics must see only those.
    """

    examples: Examples
    present: Array
    seed: Array
    sizes: tuple[int, ...] = ()


class Step(NamedTuple):
    """A batch's loss, and the model's weights and the metrics' totals after its forward pass."""

    loss: Array
    trainable: list[Array]
    non_trainable: list[Array]
    totals: list[Array]


class Convolutions(NamedTuple):
    """How many values a row's patches have in all convolutions, and how many their kernels."""

    patches: int
    kernels: int


class Traits(NamedTuple):
    """What a plan needs to know of a model. The defaults assume nothing of it.

    Attributes:
        bytes_per_row: A rough size of the values that it computes from one row.
        is_pure: Whether calls use no variables and no global randomness, so that several clients
            can train at once.
        custom_code: Names code that is not the framework's own, or is None.
        mixes_rows: Names what might let padded rows reach real ones, or is None.
        layers_mix_rows: Whether its layers might, and not only its loss or metrics.
        batch_statistics: Names a layer that learns statistics of its batches, or is None.
        convolves: Whether it has a convolution.
        convolutions: Their sizes, if all of them can run as products.
        is_dense: Whether it has only dense layers and normalisation.
        is_plain_cnn: Whether it has, besides those, only convolutions and pooling.
        has_embeddings: Whether `bad_token` can find anything.
        uses_float16: Whether its loss must be scaled up, so that gradients do not vanish.
        supports_xla: Whether XLA can compile it, with another kernel in place of cuDNN's.
        prefers_cudnn: Whether its framework would rather give it cuDNN's cells than compile it.
    """

    bytes_per_row: int = 0
    is_pure: bool = True
    custom_code: str | None = "the model"
    mixes_rows: str | None = "the model"
    layers_mix_rows: bool = True
    batch_statistics: str | None = None
    convolves: bool = False
    convolutions: Convolutions | None = None
    is_dense: bool = False
    is_plain_cnn: bool = False
    has_embeddings: bool = False
    uses_float16: bool = False
    supports_xla: bool = True
    prefers_cudnn: bool = False


class Execution(NamedTuple):
    """How a plan runs the model: on which kind of device, and with which of its means."""

    device_kind: str
    xla: bool
    vectorized: bool
    convolutions_as_products: bool


class Model(abc.ABC):
    """A model with its loss and metrics, as pure functions of arrays. It knows no clients.

    A subclass of your own calls `super().__init__`, and needs only the abstract methods.

    Args:
        framework: "tensorflow", "jax" or "torch": whose arrays the methods take and give.
        weights: The first ones, as two lists.

    Attributes:
        ops: The backend that it computes with.
        template: The types and the places of its weights.
        traits: What it is made of.
        float_dtype: What floats in its data become.
        updated: Indexes of the non-trainable weights that training changes.
        label_rules: For each array of labels, which values the loss takes, if that is known.
        unused_optimizer: Names one that the user's model came with.
    """

    ops: CompiledBackend
    template: Template
    traits: Traits
    float_dtype: np.dtype
    updated: tuple[int, ...] = ()
    label_rules: tuple[LabelRule | None, ...] = ()
    unused_optimizer: str | None = None

    def __init__(self, framework: str, weights: ModelWeights) -> None:
        self.ops = cast(CompiledBackend, backends.named(framework))
        self.template = Template(nests.map_leaves(leaves.snapshot, weights))
        self.traits, self.float_dtype = Traits(), dtypes.FLOAT32
        self.updated = tuple(range(len(weights.non_trainable)))

    def own_weights(self) -> ModelWeights:
        """A copy of those that the user's model has now."""
        weights: ModelWeights = self.template.structure.unflatten(self.template.leaves)
        return weights

    @abc.abstractmethod
    def gradients(
        self,
        trainable: list[Array],
        non_trainable: list[Array],
        totals: list[Array],
        batch: Batch,
        loss_scale: Array = 1.0,
        training: bool = True,
    ) -> tuple[list[Array], Step]:
        """A step's gradients, of the loss times `loss_scale`."""

    @abc.abstractmethod
    def evaluate(
        self, trainable: list[Array], non_trainable: list[Array], totals: list[Array], batch: Batch
    ) -> Step:
        """A step in inference mode."""

    def predict(self, trainable: list[Array], non_trainable: list[Array], x: Nest) -> Nest:
        """Its outputs in inference mode."""
        raise NotImplementedError(f"{type(self).__name__} has no method `predict`")

    def descends(self, on_cpu: bool) -> bool:
        """Whether `descended` is right for it, and faster than a gradient and then a step.

        Users' code may clip a gradient on its way back, and on a CPU XLA is slow to add in place.
        """
        return not (on_cpu or self.traits.custom_code or self.traits.mixes_rows)

    def descended(
        self,
        trainable: list[Array],
        non_trainable: list[Array],
        totals: list[Array],
        batch: Batch,
        rate: Array,
    ) -> tuple[list[Array], Step]:
        """The trainable weights after a step of plain SGD.

        The rate enters with the loss, so a compiler can add the product that makes a kernel's
        gradient straight onto the kernel.
        """
        changes, after = self.gradients(trainable, non_trainable, totals, batch, -rate)
        return [w + change for w, change in zip(after.trainable, changes, strict=True)], after

    def why_not_side_by_side(self) -> str | None:
        """Asked only where nothing is compiled, and only if the answer matters."""
        return None if self.traits.is_pure else "the model is not pure"

    def outline(self) -> dict[str, Nest]:
        """The "model" and the "loss", in names and numbers, for a run's identity."""
        return {"model": (type(self).__name__, list(map(str, self.template.specs)))}

    def details(self, settings: dict[str, object]) -> Details:
        """Their fingerprints, and those of a run's other `settings`, which may refer to them."""
        known = [self.ops, self.template, *self.template.leaves]
        return details_of({"model": self.gradients, **settings}, known)

    @property
    def names(self) -> list[str]:
        """Of its weights, in the order of the template's leaves."""
        weights: ModelWeights = self.template.structure.unflatten(self.template.leaves)
        return weights.names

    def names_in(self, part: Nest) -> list[str]:
        """Those of the weights within a part: a name, or an object of the model's framework."""
        return within(self.names, [instance("personal", part, str, '["head"]')])

    def no_totals(self) -> list[Array]:
        """The metrics' states before any row. They must add up over batches and clients."""
        return []

    def results(self, totals: list[Array]) -> dict[str, Array]:
        """The metrics' values."""
        return {}

    def constrained(self, trainable: list[Array]) -> list[Array]:
        """The weights as they may be after a step."""
        return trainable

    def can_mask(self, labels: Nest) -> bool:
        """Whether `Batch.present` hides padding completely, for labels of this form."""
        return not self.traits.mixes_rows

    def bad_token(self, x: Nest) -> str | None:
        """Which token of these inputs the model has no embedding for, if any."""
        return None

    def refuse_unfit_text(self, sample: Examples, columns: Columns) -> None:  # noqa: B027
        """Raises if the row has text that the model cannot take."""

    def adapt(self, execution: Execution) -> None:  # noqa: B027
        """From now on, computes in the forms that run fastest under this execution."""

    def in_use(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds every use of the functions of arrays."""
        return contextlib.nullcontext()
