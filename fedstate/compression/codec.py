"""What a codec is, and the message around its payload."""

from __future__ import annotations

import abc
import json
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from fedstate.backends import NUMPY, Array, Nest, dtypes
from fedstate.backends.compiled import CompiledBackend
from fedstate.backends.tiles import Spec
from fedstate.state import leaves
from fedstate.state.containers import ModelWeights
from fedstate.state.validation import Template

MAGIC = b"FSD1"
# Values are read and written this many at a time, so that temporaries stay in the cache.
TILE = 1 << 16
FLOAT = np.dtype("<f4")


class Codec(abc.ABC):
    """Compresses trainable floats. Make one with `quantize` or `top_k`.

    Attributes:
        name: Its name in a message's header.
        setting_name: That of the one whole number which a reader must know.
        keeps_remainder: Whether a simulated client adds what it left out to its next delta.
    """

    name: ClassVar[str]
    setting_name: ClassVar[str]
    keeps_remainder: ClassVar[bool]

    def encode(self, delta: Nest, seed: int | None = None) -> bytes:
        """A message for `ClientUpdate.from_delta`, from `ModelWeights` or a trainable nest.

        Non-trainable and integer leaves go uncompressed, unless they are zero. Without a `seed`,
        random rounding is fresh each time.
        """
        weights = delta if isinstance(delta, ModelWeights) else ModelWeights(delta)
        template, compressed, raw = Template(weights), {}, {}
        first = template.structure.child(0).num_leaves
        for index, (name, leaf) in enumerate(zip(weights.names, template.arrays, strict=True)):
            array = leaves.as_real(leaves.to_numpy(leaf))
            is_float = dtypes.is_float(array.dtype)
            if is_float and index < first:
                compressed[name] = array
            elif (is_float or dtypes.is_integer(array.dtype)) and array.any():
                raw[name] = array if is_float else _exact(name, array)
        shapes = (
            {name: NUMPY.spec(array) for name, array in part.items()} for part in (compressed, raw)
        )
        with np.errstate(all="ignore"):
            flat = [array.reshape(-1) for array in compressed.values()]
            payload = self.pack(flat, np.random.default_rng(seed))
            parts = [np.asarray(x, FLOAT, "C").reshape(-1) for x in raw.values()] + payload
        return b"".join([self._header(*shapes), *(part.data for part in parts)])

    def message_bytes(self, compressed: Mapping[str, Spec], raw: Mapping[str, Spec]) -> int:
        """The length of a message with these leaves."""
        sizes = [spec.size for spec in compressed.values()]
        payload = self.payload_bytes(self.setting(sum(sizes)), sizes)
        return len(self._header(compressed, raw)) + 4 * sum(x.size for x in raw.values()) + payload

    @abc.abstractmethod
    def setting(self, values: int) -> int:
        """For a delta of so many values."""

    @abc.abstractmethod
    def pack(self, vectors: Sequence[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
        """The payload, in flat parts."""

    @abc.abstractmethod
    def received(self, ops: CompiledBackend, vectors: Sequence[Array], key: Array) -> list[Array]:
        """What a reader would unpack, from float32 vectors, inside a compiled round."""

    @staticmethod
    @abc.abstractmethod
    def payload_bytes(setting: int, sizes: Sequence[int]) -> int:
        """For leaves of these sizes. Raises a `ValueError` for a setting that cannot be."""

    @staticmethod
    def check(setting: int, sizes: Sequence[int], payload: np.ndarray) -> None:
        """Raises a `ValueError` unless a payload of the right length can be unpacked."""
        return

    @staticmethod
    @abc.abstractmethod
    def unpack(setting: int, sizes: Sequence[int], payload: np.ndarray) -> np.ndarray:
        """The leaves' values, end to end, in float32."""

    def _header(self, compressed: Mapping[str, Spec], raw: Mapping[str, Spec]) -> bytes:
        header = {
            "codec": self.name,
            self.setting_name: self.setting(sum(spec.size for spec in compressed.values())),
            "compressed": [(name, spec.shape) for name, spec in compressed.items()],
            "raw": [(name, spec.shape) for name, spec in raw.items()],
        }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 4)
        return MAGIC + len(text).to_bytes(4, "little") + text


def _exact(name: str, array: np.ndarray) -> np.ndarray:
    """An unsigned difference has wrapped around where it is negative."""
    signed = array.astype(f"i{array.dtype.itemsize}")
    if int(signed.min()) < -(2**24) or int(signed.max()) > 2**24:
        raise ValueError(f"{name} changes by more than 2**24, which a message cannot hold exactly")
    return signed
