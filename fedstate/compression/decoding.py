"""Reads messages from strangers: each is checked against the model before it gets any memory."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from fedstate.backends import NUMPY, Nest, dtypes
from fedstate.backends.tiles import Spec
from fedstate.compression.codec import FLOAT, MAGIC, Codec
from fedstate.compression.quantization import Quantize
from fedstate.compression.sparsification import TopK
from fedstate.state.containers import ModelWeights
from fedstate.state.lookup import indexes_by_name
from fedstate.state.validation import Template, WeightMismatchError

Bytes: TypeAlias = bytes | bytearray | memoryview
_CODECS: dict[str, type[Codec]] = {Quantize.name: Quantize, TopK.name: TopK}


class _Header(NamedTuple):
    """`compressed` and `raw` are indexes of the model's leaves, and `sizes` those of the first."""

    codec: type[Codec]
    setting: int
    compressed: list[int]
    raw: list[int]
    sizes: list[int]
    raw_bytes: int
    payload_bytes: int


class Message(NamedTuple):
    """One that fits a model with leaves of `specs`, and so can be decoded."""

    header: _Header
    body: np.ndarray
    specs: Sequence[Spec]

    def arrays(self) -> list[np.ndarray | None]:
        """A new delta in the working dtype for each leaf that it has, and None for the others."""
        header, body = self.header, self.body
        arrays: list[np.ndarray | None] = [None] * len(self.specs)
        with np.errstate(all="ignore"):
            unpacked = header.codec.unpack(header.setting, header.sizes, body[header.raw_bytes :])
            raw = body[: header.raw_bytes].view(FLOAT).copy()
            for indexes, flat in ((header.compressed, unpacked), (header.raw, raw)):
                for index in indexes:
                    spec = self.specs[index]
                    own, flat = flat[: spec.size].reshape(spec.shape), flat[spec.size :]
                    arrays[index] = NUMPY.cast(own, NUMPY.working_dtype(spec.dtype))
        return arrays


class Decoder:
    """For a model whose leaves have `specs` and these `indexes`, and that must get `required`."""

    def __init__(
        self, specs: Sequence[Spec], indexes: Mapping[str, int], required: Collection[int]
    ) -> None:
        self._specs, self._indexes, self._required = specs, indexes, required
        # Room for every name with all its letters escaped, and for indented shapes.
        self._longest_header = 1024 + sum(12 * len(name) + 256 for name in indexes)
        self._last: tuple[bytes, _Header] | None = None

    def checked(self, message: Bytes, subject: str) -> Message:
        """Raises `WeightMismatchError`, which opens with `subject`, unless the message fits."""
        try:
            content = np.frombuffer(message, np.uint8)
            if content[:4].tobytes() != MAGIC:
                raise ValueError("it is no message of fs.compression")
            length = int.from_bytes(content[4:8].tobytes(), "little")
            if length > self._longest_header:
                raise ValueError(f"its header has {length:,} bytes, more than this model's can")
            if 8 + length > len(content):
                raise ValueError("it is cut short within its header")
            header, body = self._parsed(content[8 : 8 + length].tobytes()), content[8 + length :]
            if extra := len(body) - header.raw_bytes - header.payload_bytes:
                raise ValueError(
                    f"it is {abs(extra):,} bytes too {'long' if extra > 0 else 'short'}"
                )
            header.codec.check(header.setting, header.sizes, body[header.raw_bytes :])
        except ValueError as error:
            raise WeightMismatchError(f"{subject}: {error}") from None
        return Message(header, body, self._specs)

    def _parsed(self, text: bytes) -> _Header:
        """Most clients send the same header."""
        if (last := self._last) is None or last[0] != text:
            last = self._last = text, self._header(text)
        return last[1]

    def _header(self, text: bytes) -> _Header:
        try:
            fields = json.loads(text)
            codec = _CODECS[fields["codec"]]
            setting = fields[codec.setting_name]
            parts = [[(k, tuple(shape)) for k, shape in fields[x]] for x in ("compressed", "raw")]
        except (LookupError, RecursionError, TypeError, ValueError):
            raise ValueError("its header is damaged, or names an unknown codec") from None
        if type(setting) is not int:
            raise ValueError(f"its {codec.setting_name} is no whole number")
        compressed, raw = ([self._index(*entry) for entry in part] for part in parts)
        if len(sent := {*compressed, *raw}) != len(compressed) + len(raw):
            raise ValueError("it has a leaf twice")
        if missing := set(self._required) - sent:
            name = next(name for name, index in self._indexes.items() if index in missing)
            raise ValueError(f"it lacks {name!r}")
        sizes, others = ([self._specs[index].size for index in part] for part in (compressed, raw))
        payload_bytes = codec.payload_bytes(setting, sizes)
        return _Header(codec, setting, compressed, raw, sizes, 4 * sum(others), payload_bytes)

    def _index(self, name: object, shape: tuple[object, ...]) -> int:
        if not isinstance(name, str) or (index := self._indexes.get(name)) is None:
            raise ValueError(f"the model has no leaf {reprlib.repr(name)}")
        spec = self._specs[index]
        if shape != spec.shape or not (dtypes.is_float(spec.dtype) or spec.dtype.kind in "iu"):
            raise ValueError(f"{name!r} is {spec}, but has the shape {reprlib.repr(list(shape))}")
        return index


def decode(message: Bytes, like: Nest) -> Nest:
    """The delta that a server gets from a message, in the containers and dtypes of `like`.

    Raises:
        WeightMismatchError: The message is damaged, or was made for other leaves.
    """
    weights = like if isinstance(like, ModelWeights) else ModelWeights(like)
    template = Template(weights)
    decoder = Decoder(template.specs, indexes_by_name(weights), ())
    found = decoder.checked(message, "the message does not fit").arrays()
    delta = template.build(
        np.zeros(shape, dtype) if array is None else array.astype(dtype, copy=False)
        for array, (dtype, shape) in zip(found, template.specs, strict=True)
    )
    return delta if like is weights else delta.trainable
