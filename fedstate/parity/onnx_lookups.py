"""Keras's lookup layers in ONNX. tf2onnx keeps their nodes, but loses their tables."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from fedstate.backends import Array, Nest
from fedstate.settings import import_extra
from fedstate.state.keras_internals import Change, Layer

_DOMAIN = "ai.onnx.ml"


class Lookups:
    """The tables of some layers. `changes` give each table's nodes a name by which to find it."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        owners = [layer for layer in layers if hasattr(layer, "lookup_table")]
        self._tables = [layer.lookup_table for layer in owners]
        self.changes: list[Change] = [
            (layer, "call", _scoped(layer.call, f"table_{number}_of_lookup"))
            for number, layer in enumerate(owners)
        ]

    def filled(self, content: bytes) -> bytes:
        """The ONNX model with a `LabelEncoder` in place of each such node."""
        if not self._tables:
            return content
        onnx = import_extra("onnx", "onnx")
        model = onnx.load_model_from_string(content)
        graph, unused = model.graph, set[str]()
        for node in graph.node:
            number = re.findall(r"table_(\d+)_of_lookup", node.name)
            if node.op_type == "LookupTableFindV2" and number:
                entries = _entries(self._tables[int(number[-1])])
                unused |= {node.input[0], node.input[2]}
                arguments = "LabelEncoder", node.input[1:2], node.output, node.name
                node.CopyFrom(onnx.helper.make_node(*arguments, domain=_DOMAIN, **entries))
        unused -= {name for node in graph.node for name in node.input}
        for values in (graph.input, graph.initializer):
            for value in [value for value in values if value.name in unused]:
                values.remove(value)
        if _DOMAIN not in (opset.domain for opset in model.opset_import):
            model.opset_import.append(onnx.helper.make_opsetid(_DOMAIN, 2))
        return bytes(model.SerializeToString())


def _scoped(call: Nest, name: str) -> Nest:
    import tensorflow as tf

    @functools.wraps(call)
    def scoped(*arguments: Nest, **keywords: Nest) -> Nest:
        with tf.name_scope(name):
            return call(*arguments, **keywords)

    return scoped


def _entries(table: Nest) -> dict[str, Nest]:
    import tensorflow as tf

    def kind(array: Array) -> str:
        return "string" if array.dtype == object else "int64"

    keys, values = (array.numpy() for array in table.export())
    # A key that is longer, or larger, than all others shows the value of unknown ones.
    unknown = max(keys, key=len) + b"?" if kind(keys) == "string" else keys.max() + 1
    return {
        f"keys_{kind(keys)}s": keys.tolist(),
        f"values_{kind(values)}s": values.tolist(),
        f"default_{kind(values)}": table.lookup(tf.constant([unknown])).numpy().tolist()[0],
    }
