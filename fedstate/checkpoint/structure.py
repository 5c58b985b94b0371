"""A nest as JSON and named tensors. Reading builds only the types that this module lists."""

from __future__ import annotations

import collections
import struct
from collections.abc import Hashable, Mapping
from typing import TypeAlias

import numpy as np

from fedstate.backends import Array, Nest, dtypes
from fedstate.checkpoint.container import CODES
from fedstate.state import leaves, nests
from fedstate.state.clients.states import ClientStates
from fedstate.state.containers import ModelWeights, ServerState, placed
from fedstate.state.places import Places

# A list of a kind and its content, as JSON can hold it. docs/checkpoints.md lists the kinds.
Node: TypeAlias = list[Nest]

_RECORDS = {"ModelWeights": ModelWeights, "ServerState": ServerState}


def encode(value: Nest, path: str, tensors: dict[str, Array]) -> Node:
    """`[kind, ...]` for a value, whose arrays go into `tensors` under their paths."""

    def store(array: Array) -> str:
        # The name is for other readers; safetensors wants valid UTF-8, and no name twice.
        name = path.encode(errors="backslashreplace").decode()
        name = f"{name}#{len(tensors)}" if name in tensors or name == "__metadata__" else name
        tensors[name] = array
        return name

    def child(key: Hashable, item: Nest) -> Node:
        return encode(item, f"{path}/{key}" if path else str(key), tensors)

    kind = type(value)
    if value is None or kind in (bool, str):
        return ["json", value]
    if kind is int:
        return ["int", hex(value)]
    if kind in (float, complex):
        return [kind.__name__, struct.pack("<2d", value.real, value.imag).hex()]
    if kind is bytes:
        return ["bytes", store(np.frombuffer(value, np.uint8))]
    if (names := nests.field_names(kind)) is not None:
        fields = [[name, child(name, getattr(value, name))] for name in names]
        tag = "namedtuple" if isinstance(value, tuple) else "record"
        places = [value.places] if kind is ModelWeights and value.places else []
        return [kind.__name__ if kind in _RECORDS.values() else tag, fields, kind.__name__, *places]
    if kind is ClientStates and value:
        raise TypeError(
            f"{path}: client states can be saved only in the state that is the checkpoint"
        )
    if isinstance(value, Mapping):
        # The leaves must come back in this order, which the optimizer's slots follow.
        keys = nests.keys_in_order(value)
        is_ordered = isinstance(value, collections.OrderedDict)
        is_ordered = is_ordered or keys != nests.keys_in_order(dict.fromkeys(value))
        items = [
            [child(f"{k}:key", k), child(k, value[k])] for k in (keys if is_ordered else value)
        ]
        return ["OrderedDict" if is_ordered else "dict", items]
    if isinstance(value, (list, tuple)):
        items = [child(index, item) for index, item in enumerate(value)]
        return ["list" if isinstance(value, list) else "tuple", items]
    array = leaves.as_array(value)
    if array is None or getattr(array.dtype, "names", None):
        raise TypeError(f"{path}: {kind.__name__} cannot be saved")
    if isinstance(value, np.generic):
        return ["scalar", encode(np.asarray(value), path, tensors)]
    if leaves.spec_of(array).dtype.name in CODES:
        return ["tensor", store(array)]
    array = leaves.to_numpy(array)
    if array.dtype.hasobject:
        items = [child(index, item) for index, item in enumerate(array.flat)]
        return ["text", items, array.shape, array.dtype.kind]
    name = array.dtype.name if "float" in array.dtype.name else array.dtype.str
    return ["raw", store(np.ascontiguousarray(array).reshape(-1).view(np.uint8)), array.shape, name]


def decode(node: Node, tensors: dict[str, np.ndarray]) -> Nest:
    """The value that `encode` described. It takes each tensor out, so that none is used twice."""
    kind, content, *rest = node
    if kind == "json":
        return content
    if kind == "int":
        return int(content, 16)
    if kind in ("float", "complex"):
        real, imaginary = struct.unpack("<2d", bytes.fromhex(content))
        return real if kind == "float" else complex(real, imaginary)
    if kind == "bytes":
        return tensors.pop(content).tobytes()
    if kind == "tensor":
        return leaves.freeze(tensors.pop(content))
    if kind == "raw":
        return leaves.freeze(tensors.pop(content).view(dtypes.named(rest[1])).reshape(rest[0]))
    if kind == "scalar":
        return decode(content, tensors)[()]
    if kind in ("list", "tuple", "text"):
        items = [decode(item, tensors) for item in content]
        if kind == "text":
            return leaves.freeze(np.array(items, "T" if rest[1] == "T" else "O").reshape(rest[0]))
        return items if kind == "list" else tuple(items)
    if kind in ("dict", "OrderedDict"):
        pairs = [(decode(key, tensors), decode(item, tensors)) for key, item in content]
        return dict(pairs) if kind == "dict" else collections.OrderedDict(pairs)
    fields = collections.OrderedDict((name, decode(item, tensors)) for name, item in content)
    if kind == "namedtuple":
        # `namedtuple` takes nothing but identifiers.
        return collections.namedtuple(rest[0], list(fields), rename=True)(*fields.values())
    if kind == "ModelWeights" and rest[1:]:
        return placed(ModelWeights(**fields), Places(*map(tuple, rest[1])))
    return fields if kind == "record" else _RECORDS[kind](**fields)
