"""Matches a client's delta with the model, in each form that it may have."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from fedstate.backends import NUMPY, Array, Nest, dtypes
from fedstate.backends.tiles import Spec
from fedstate.compression.decoding import Decoder
from fedstate.server.layout import Layout
from fedstate.state import leaves, nests
from fedstate.state.containers import ModelWeights
from fedstate.state.lookup import indexes_by_name
from fedstate.state.validation import Template, WeightMismatchError


class DeltaReader:
    """Gives an array for each of the model's leaves. The non-trainable channel has all of its
    arrays or else None for each, so frozen weights that a client leaves out cost nothing.
    """

    def __init__(self, template: Template, layout: Layout) -> None:
        self._template, self._layout = template, layout
        self._forms: dict[Hashable, list[Template]] = {}

    def read(self, delta: Nest, subject: str) -> list[Array] | Callable[[], list[Array]]:
        """A message is only checked: the result then decodes it."""
        if isinstance(delta, (bytes, bytearray, memoryview)):
            message = self._decoder.checked(delta, subject)
            return lambda: self._completed(message.arrays())
        structure, everything = self._template.structure, range(len(self._template.specs))
        if isinstance(delta, ModelWeights) and not nests.leaves_of(delta.non_trainable):
            is_named = delta.places and self._template.places
            delta = (
                dict(zip(delta.names, delta.trainable, strict=True))
                if is_named
                else delta.trainable
            )
        indexes: Sequence[int]
        if isinstance(delta, Mapping) and self._is_by_name(delta):
            names = {self._indexes[name]: name for name in delta if name in self._indexes}
            names = {index: self._names[index] for index in self._layout.trainable} | names
            structure = nests.flatten(dict.fromkeys(names.values(), 0))[1]
            indexes = [self._indexes[str(name)] for name in structure.entries()]
        elif isinstance(delta, ModelWeights):
            indexes = everything
        else:
            structure = structure.child(0)
            indexes = everything[: structure.num_leaves]
        arrays: list[Array] = [None] * len(everything)
        found = self._matched(structure, indexes, delta, subject)
        for index, array in zip(indexes, found, strict=True):
            arrays[index] = array
        return self._completed(arrays)

    def _is_by_name(self, delta: Mapping[Hashable, Nest]) -> bool:
        """Otherwise its keys are those of the trainable nest, which may be deeper or no text."""
        is_flat = not any(isinstance(x, (Mapping, list, tuple)) for x in delta.values())
        return is_flat and any(name in self._indexes for name in delta)

    def _matched(
        self, structure: nests.Structure, indexes: Sequence[int], delta: Nest, subject: str
    ) -> list[Array]:
        """The delta of half precision may be float32."""
        if (forms := self._forms.get(structure)) is None:
            own = tuple(self._template.specs[index] for index in indexes)
            wide = tuple(
                Spec(dtypes.FLOAT32, x.shape) if dtypes.is_half(x.dtype) else x for x in own
            )
            blanks = ([_blank(x) for x in specs] for specs in dict.fromkeys([own, wide]))
            name = "" if structure.type is ModelWeights else "delta"
            forms = [Template(structure.unflatten(part), name) for part in blanks]
            self._forms = {structure: forms}
        for form in forms[1:]:
            with contextlib.suppress(WeightMismatchError):
                return form.match_plain(delta) or form.match(delta, subject)
        return forms[0].match_plain(delta) or forms[0].match(delta, subject)

    def _completed(self, arrays: list[Array]) -> list[Array]:
        others = self._layout.non_trainable
        for index in others if any(arrays[index] is not None for index in others) else ():
            (dtype, shape), array = self._template.specs[index], arrays[index]
            if array is None:
                arrays[index] = np.zeros(shape, NUMPY.working_dtype(dtype))
            elif dtypes.is_integer(leaves.spec_of(array).dtype):
                # An unsigned difference has wrapped around where it is negative.
                signed = leaves.to_numpy(array).astype(f"i{dtype.itemsize}")
                arrays[index] = signed.astype(np.float64)
        return arrays

    @functools.cached_property
    def _weights(self) -> ModelWeights:
        weights: ModelWeights = self._template.structure.unflatten(self._template.leaves)
        return weights

    @functools.cached_property
    def _names(self) -> list[str]:
        return self._weights.names

    @functools.cached_property
    def _indexes(self) -> dict[str, int]:
        return indexes_by_name(self._weights)

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._template.specs, self._indexes, self._layout.trainable)


def _blank(spec: Spec) -> np.ndarray:
    return np.broadcast_to(np.array("" if spec.dtype.hasobject else 0, spec.dtype), spec.shape)
