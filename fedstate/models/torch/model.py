"""A PyTorch module and its loss as a `Model`."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from fedstate.backends import Array, Nest
from fedstate.backends.compiled import CompiledBackend
from fedstate.backends.torch.backend import TorchBackend
from fedstate.data import narrowing
from fedstate.data.examples import Examples
from fedstate.fingerprints.details import Details, details_of
from fedstate.models.base import Batch, Execution, Objective, Step, Traits
from fedstate.models.plain import PlainModel
from fedstate.models.torch import inspection
from fedstate.models.torch.losses import Loss, scores_of
from fedstate.models.torch.private_copy import PrivateCopy, copy_of
from fedstate.state import nests
from fedstate.state.containers import ModelWeights, variables_of
from fedstate.state.torch_modules import TorchModule
from fedstate.state.validation import Template

# Held by whoever seeds PyTorch's global generator.
_GLOBAL_GENERATOR = threading.RLock()


class TorchAdapter(PlainModel):
    """Each thread calls a private copy of the module, so the user's own is never changed."""

    ops: TorchBackend

    def __init__(
        self, ops: CompiledBackend, module: TorchModule, objective: Objective, sample: Examples
    ) -> None:
        assert isinstance(ops, TorchBackend)
        self.ops, self._original, self._given_loss = ops, module, objective.loss
        self.template = Template(variables_of(module))
        self._first = self.template.structure.child(0).num_leaves
        if not self._first:
            raise ValueError("the module has no parameters that require a gradient")
        if renormed := next(
            (k for k, x in module.named_modules() if getattr(x, "max_norm", None)), None
        ):
            raise ValueError(f"{renormed!r} has a max_norm, and so changes its weight when called")
        self.take_objective(objective)
        self._loss = Loss(objective.loss, ops.device)
        self.takes_one_hot = not self._loss.is_binary
        self.threshold = 0.5 if type(self._loss.function) is nn.BCELoss else 0.0
        self._input_dtype = self.template.leaves[0].dtype
        self.float_dtype = ops.working_dtype(self.template.specs[0].dtype)
        # Autocast belongs to the caller's thread, so ours take it from here.
        kind = ops.device.type
        self._autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._pristine = copy_of(ops, module, ops.device).eval()
        self._copies, self._is_vectorized = threading.local(), False
        self.traits = Traits(is_pure=False)
        self._sample = narrowing.for_device(ops, self.float_dtype, sample)
        with self.in_use(), ops.on(ops.device):
            self._inspect()

    def own_weights(self) -> ModelWeights:
        return ModelWeights.from_model(self._original)

    def forward(
        self, trainable: list[Array], non_trainable: list[Array], x: Nest, seed: Array
    ) -> tuple[Nest, list[Array]]:
        others = list(non_trainable)
        for index in self.updated:
            others[index] = others[index].clone()
        outputs, after = self._call([*trainable, *others], x, seed)
        for index in self.updated:
            others[index] = after[self._first + index]
        return outputs, others

    def loss(self, outputs: Nest, examples: Examples, present: Array) -> Array:
        loss, weights = self._loss, examples.sample_weight
        scores, labels = loss.arguments(outputs, examples.y)
        values = loss.function(scores, labels)
        if (shares := loss.shares(labels)) is None and not loss.is_sum:
            return self.mean(values, examples, present)
        values = values if weights is None else values * self.widened(weights, values)
        if present is not None:
            real = self.ops.along_rows(present, values)
            values, shares = values * real, None if shares is None else shares * real
        if loss.is_sum or shares is None:
            return values.sum()
        # A batch of nothing but ignored labels has a loss of zero.
        return values.sum() / shares.sum().to(values.dtype).clamp(min=1e-30)

    def scores(self, outputs: Nest, labels: Nest) -> tuple[Array, Array]:
        if not self._loss.is_by_class:
            return scores_of(outputs), labels >= 0
        scores = self._loss.arguments(outputs, labels)[0].movedim(1, -1)
        return scores, labels != self._loss.function.ignore_index

    def probe(self, x: Nest) -> Nest:
        weights, seed = self._weights(), self.ops.cast([0, 0], np.dtype(np.int32))
        outputs = self.forward(weights[: self._first], weights[self._first :], x, seed)[0]
        return getattr(outputs, "logits", outputs)

    def predict(self, trainable: list[Array], non_trainable: list[Array], x: Nest) -> Nest:
        outputs = super().predict(trainable, non_trainable, x)
        return getattr(outputs, "logits", outputs)

    def descends(self, on_cpu: bool) -> bool:
        return True

    def descended(
        self,
        trainable: list[Array],
        non_trainable: list[Array],
        totals: list[Array],
        batch: Batch,
        rate: Array,
    ) -> tuple[list[Array], Step]:
        gradients, after = self.gradients(trainable, non_trainable, totals, batch)
        pairs, back = zip(trainable, gradients, strict=True), -rate
        if self._is_vectorized:
            return [w + g * back for w, g in pairs], after  # The form that a replay fuses.
        # Into the gradients' own memory, unless two of them share it.
        are_apart = len({g.untyped_storage().data_ptr() for g in gradients}) == len(gradients)
        return [
            torch.addcmul(w, g, back, out=g if are_apart and g.stride() == w.stride() else None)
            for w, g in pairs
        ], after

    def adapt(self, execution: Execution) -> None:
        self._is_vectorized = execution.vectorized

    def why_not_side_by_side(self) -> str | None:
        if self._why_apart:
            return self._why_apart
        weights, ops = self._weights(), self.ops
        batch = ops.as_arrays(Batch(self._rows(2), None, np.zeros(2, np.int32)))
        changing = weights[: self._first], [weights[self._first + i] for i in self.updated], batch

        def lane(row: Nest) -> Nest:
            others = weights[self._first :]
            for index, value in zip(self.updated, row[1], strict=True):
                others[index] = value
            return self.gradients(row[0], others, self.no_totals(), row[2])[0]

        try:
            with ops.on(ops.device), warnings.catch_warnings():
                # PyTorch warns where it would loop over the clients itself.
                warnings.filterwarnings("error", ".*performance drop")
                ops.vectorize(lane, nests.map_leaves(lambda x: torch.stack([x, x]), changing))
        except Exception as error:  # A module may fail in any way.
            return f"torch.vmap fails on it: {str(error).splitlines()[0][:120]}"
        return None

    def names_in(self, part: Nest) -> list[str]:
        """A part is a submodule, a class of them, or the name of one or of a weight."""
        layers = dict(self._original.named_modules(remove_duplicate=False))
        if isinstance(part, str) and part not in layers:
            if part not in self.names:
                known = [name for name, _ in self._original.named_children()]
                raise ValueError(f"personal: the module has no {part!r}; it has {known[:20]}")
            return [part]
        chosen: list[TorchModule]
        if isinstance(part, type):
            chosen = [layer for layer in layers.values() if isinstance(layer, part)]
        else:
            chosen = [x for name, x in layers.items() if x is part or name == part]
        wanted = {id(x) for layer in chosen for x in (*layer.parameters(), *layer.buffers())}
        return [k for k, x in zip(self.names, self.template.leaves, strict=True) if id(x) in wanted]

    def outline(self) -> dict[str, Nest]:
        kinds = [type(layer).__name__ for layer in self._pristine.modules()]
        return {"model": (kinds, list(map(str, self.template.specs))), "loss": self._given_loss}

    def details(self, settings: dict[str, object]) -> Details:
        """The first weights do not count, nor does the mode that the user's module is in."""
        layers, loss = list(self._pristine.modules()), self._given_loss
        known = [*layers, *self._original.modules(), *self.template.leaves]
        model = [(x.extra_repr(), type(x).forward.__get__(x)) for x in layers], str(self._autocast)
        if isinstance(loss, nn.Module):
            known.append(loss)
            settings_of = {k: x for k, x in vars(loss).items() if k[0] != "_" and k != "training"}
            loss = loss.forward, settings_of, loss.state_dict()
        return details_of({"model": model, "loss": loss, **settings}, known)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        if self.traits.is_pure:
            yield
            return
        generator = self._generator()
        with _GLOBAL_GENERATOR:
            before = generator.get_state()
            try:
                yield
            finally:
                generator.set_state(before)

    def _call(self, weights: list[Array], x: Nest, seed: Array) -> tuple[Nest, list[Array]]:
        if not hasattr(self._copies, "own"):
            self._copies.own = PrivateCopy(self.ops, self._pristine, self.ops.device)
        if seed is not None and not self.traits.is_pure:
            high, low = seed.tolist()
            self._generator().manual_seed(hash((high, low)) % 2**63)
        x = nests.map_leaves(lambda x: x.to(self._input_dtype) if x.is_floating_point() else x, x)
        kind, dtype = self.ops.device.type, self._autocast
        with (
            torch.autocast(kind, dtype, cache_enabled=False) if dtype else contextlib.nullcontext()
        ):
            result: tuple[Nest, list[Array]] = self._copies.own(weights, x, seed)
        return result

    def _inspect(self) -> None:
        ops, rows = self.ops, self.ops.as_arrays(self._rows(2))
        seed, weights = ops.cast([0, 0], np.dtype(np.int32)), self._weights()
        self._copies.own = PrivateCopy(ops, self._pristine, ops.device)
        module, self.traits = self._copies.own.module, Traits()
        found = inspection.inspect(
            module, lambda own: self._call(own, rows.x, seed), weights, self._generator()
        )
        if assigned := [self.names[index] for index in found.changed if index < self._first]:
            raise ValueError(f"the module changes its parameter {assigned[0]!r} when it is called")
        statistics = inspection.statistics_of(module)
        tracked = {id(buffer) for buffers in statistics.values() for buffer in buffers}
        changed = {
            *found.changed,
            *(i for i, x in enumerate(self.template.leaves) if id(x) in tracked),
        }
        self.updated = tuple(index - self._first for index in sorted(changed))
        labels = nests.map_leaves(torch.zeros_like, rows.y)
        self.label_rules = (self._loss.label_rule(found.outputs, labels),)
        is_by_row = self._loss.function(*self._loss.arguments(found.outputs, labels)).shape[:1] == (
            2,
        )
        pooling = self.what_pools(found.outputs, labels) if is_by_row else "the loss"
        mixing = next(iter(statistics), None)
        if not mixing and (found.draws_globally or self.mixes_rows(self._sample)):
            mixing = "the module"
        self.traits = Traits(
            bytes_per_row=found.output_bytes // 2,
            is_pure=not found.draws_globally,
            mixes_rows=mixing or pooling,
            batch_statistics=next((name for name, own in statistics.items() if own), None),
            convolves=inspection.convolves(module),
            uses_float16=found.has_float16,
        )
        reasons = (
            (found.draws_globally, "it draws from PyTorch's global generator"),
            (found.draws_in_python, "it draws random numbers in Python"),
            (found.has_float16, "float16 needs a loss scale for each client"),
            (inspection.first_of(module, nn.RNNBase), "PyTorch cannot vectorise recurrent layers"),
        )
        self._why_apart = next((why for holds, why in reasons if holds), None)

    def _rows(self, count: int) -> Examples:
        rows: Examples = nests.map_leaves(lambda x: np.concatenate([x] * count), self._sample)
        return rows

    def _weights(self) -> list[Array]:
        return [self.ops.place(x, self.ops.device) for x in self.template.leaves]

    def _generator(self) -> torch.Generator:
        device = self.ops.device
        if device.type == "cpu":
            return torch.default_generator
        torch.cuda.init()
        return torch.cuda.default_generators[device.index]
