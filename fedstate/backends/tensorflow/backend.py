"""TensorFlow: for Keras 2 and 3, and for tensors on an accelerator or inside TFF."""

from __future__ import annotations

import contextlib
import functools
import platform
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import config
from tensorflow.python.util import _pywrap_util_port

from fedstate.backends.base import Array, Device, Nest, T
from fedstate.backends.compiled import GraphBackend, Trace
from fedstate.backends.cpu import aligned
from fedstate.backends.tensorflow import products
from fedstate.backends.tensorflow.programs import Compiled
from fedstate.backends.tiles import Spec


class TensorFlowBackend(GraphBackend):
    name = "tensorflow"

    def __init__(self) -> None:
        self.where, self.minimum, self.maximum = tf.where, tf.minimum, tf.maximum
        self.sqrt, self.exp, self.expm1 = tf.sqrt, tf.exp, tf.math.expm1
        self.sign, self.rint, self.isfinite = tf.sign, tf.round, tf.math.is_finite
        self.sum, self.max, self.min = tf.reduce_sum, tf.reduce_max, tf.reduce_min
        self.all, self.cumsum, self.equal = tf.reduce_all, tf.cumsum, tf.equal
        self.abs, self.square, self.log, self.clip = (
            tf.abs,
            tf.square,
            tf.math.log,
            tf.clip_by_value,
        )
        self.mean, self.any, self.argmax = tf.reduce_mean, tf.reduce_any, tf.argmax
        self.expand_dims, self.zeros_like = tf.expand_dims, tf.zeros_like
        self.sort, self.argsort = tf.sort, functools.partial(tf.argsort, stable=True)
        self.cos, self.floor, self.right_shift = tf.cos, tf.floor, tf.bitwise.right_shift
        self.take = lambda array, indices, axis=0: tf.gather(array, indices, axis=axis)
        self.reshape, self.transpose, self.broadcast_to = tf.reshape, tf.transpose, tf.broadcast_to
        self.concatenate, self.stack = tf.concat, tf.stack
        self.matmul = products.matmul

    def cast(self, value: Array, dtype: np.dtype) -> Array:
        if tf.is_tensor(value):
            return tf.cast(value, dtype)
        # `tf.cast` would take a Python float through float32.
        return tf.constant(np.asarray(value, dtype))

    def same_bits(self, a: Array, b: Array) -> Array:
        words = np.dtype(f"i{self.dtype(a).itemsize}")
        return tf.equal(tf.bitcast(a, words), tf.bitcast(b, words))

    def positions(self, vector: Array) -> Array:
        return tf.range(tf.shape(vector)[0] if vector.shape[0] is None else vector.shape[0])

    def dtype(self, array: Array) -> np.dtype:
        return np.dtype(tf.as_dtype(array.dtype).as_numpy_dtype)

    def to_numpy(self, array: Array) -> np.ndarray:
        # The buffer protocol, which saves a copy, has no bfloat16.
        return np.asarray(array.numpy() if array.dtype == tf.bfloat16 else array)

    def place_like(self, value: Array, model: Array) -> Array:
        if self.is_traced(model) or self.in_host_memory(model):
            return tf.convert_to_tensor(value)
        return self.place(value, model.device)

    def snapshot(self, array: Array) -> Array:
        # A tensor may share memory with the NumPy array that it was made from.
        if tf.executing_eagerly() and array.dtype != tf.string:
            with tf.device(array.device):
                return tf.raw_ops.DeepCopy(x=array)
        return tf.convert_to_tensor(array)

    def spec(self, array: Array) -> Spec:
        """A variable may leave its length open, as Keras 2 does for a vocabulary's weights."""
        is_open = isinstance(array, tf.Variable) and not array.shape.is_fully_defined()
        return super().spec(array.read_value() if is_open else array)

    def is_traced(self, array: Array) -> bool:
        return not tf.executing_eagerly()

    def guarded(self, array: Array, condition: Array, message: str) -> Array:
        with tf.control_dependencies([tf.debugging.Assert(condition, [message])]):
            return tf.identity(array)

    def in_host_memory(self, array: Array) -> bool:
        return not self.is_traced(array) and "CPU" in array.device

    def compile(
        self, function: Callable[..., T], static: Sequence[int] = (), xla: bool | None = None
    ) -> Callable[..., T]:
        return Compiled(function, not self.why_no_xla() if xla is None else xla)

    def cond(self, condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return tf.cond(condition, if_true, if_false)

    def while_loop(self, condition: Callable[[T], Array], body: Callable[[T], T], start: T) -> T:
        return tf.while_loop(condition, lambda c: [body(c)], [start], parallel_iterations=1)[0]

    def normal(self, key: Array, shape: Sequence[int], dtype: np.dtype) -> Array:
        return tf.random.stateless_normal(tf.constant(shape, tf.int32), key[:2], dtype=dtype)

    def devices(self, kind: str) -> list[Device]:
        return [device.name for device in tf.config.list_logical_devices(kind.upper())]

    def device_kind(self, device: Device) -> str:
        return str(tf.DeviceSpec.from_string(device).device_type).lower()

    def on(self, device: Device) -> contextlib.AbstractContextManager[object]:
        return tf.device(device)

    def place(self, value: Array, device: Device) -> Array:
        if getattr(value, "device", "").endswith(device):
            return value
        if device.endswith("CPU:0") and (shared := aligned.lent(value)) is not None:
            return tf.experimental.dlpack.from_dlpack(shared.__dlpack__())
        with tf.device(device):
            return tf.identity(value)

    def free_memory(self, device: Device) -> int | None:
        # Only a session tells a device's limit, and only for the devices of this process.
        with tf.compat.v1.Session(graph=tf.Graph()) as session:
            limits = {
                d.name.rpartition("/")[2]: d.memory_limit_bytes for d in session.list_devices()
            }
        if not (limit := limits.get(device.rpartition("/")[2])):
            return None
        try:
            return limit - tf.config.experimental.get_memory_info(device)["current"]
        except ValueError:  # Its allocator keeps no statistics.
            return None

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)

    def why_no_xla(self) -> str | None:
        """The cases in which Keras turns XLA off."""
        is_apple = platform.system() == "Darwin" and "arm" in platform.processor().lower()
        if is_apple and tf.config.list_physical_devices("GPU"):
            return "XLA has no Metal backend"
        return "op determinism is on" if config.is_op_determinism_enabled() else None

    def why_slow_convolutions(self) -> str | None:
        return None if _pywrap_util_port.IsMklEnabled() else "TensorFlow runs without oneDNN here"

    def keeps_int32_on_host(self, device: Device) -> bool:
        return self.device_kind(device) == "gpu"

    def uncompiled(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def trace(self, function: Callable[..., Nest], *arguments: Nest) -> Trace:
        def blank(leaf: Array) -> Nest:
            return tf.TensorSpec(leaf.shape, leaf.dtype) if type(leaf) is np.ndarray else leaf

        arguments = tf.nest.map_structure(blank, arguments)
        program = tf.function(function, autograph=False).get_concrete_function(*arguments)
        values = [v for op in program.graph.get_operations() for v in op.outputs if op.inputs]
        sizes = ((v.shape.num_elements() or 0) * 4 for v in values)
        return Trace(program.structured_outputs, sum(sizes))

    def map(self, function: Callable[[Nest], Nest], rows: Nest, like: Callable[[], Nest]) -> Nest:
        signature = tf.nest.map_structure(
            lambda leaf: tf.TensorSpec(leaf.shape, leaf.dtype), like()
        )
        return tf.map_fn(function, rows, fn_output_signature=signature, parallel_iterations=1)

    def vectorize(self, function: Callable[[Nest], Nest], rows: Nest) -> Nest:
        # Without the identity, it fails on a result that is a tensor from outside the function.
        return tf.vectorized_map(
            lambda row: tf.nest.map_structure(tf.identity, function(row)), rows, warn=False
        )

    def switch(self, index: Array, branches: Sequence[Callable[[], T]]) -> T:
        return tf.switch_case(index, list(branches))

    def place_of_rank(self, vector: Array, rank: int) -> Array:
        return tf.math.top_k(vector, rank).indices[rank - 1]

    def accumulate(
        self,
        step: Callable[[T, Nest], T],
        start: T,
        rows: Nest,
        reverse: bool = False,
        unroll: int = 1,
    ) -> T:
        return tf.scan(step, rows, start, parallel_iterations=1, reverse=reverse)

    def with_gradient(
        self, forward: Callable[[Nest], tuple[T, Nest]], backward: Callable[[Nest, T], Nest]
    ) -> Callable[[Nest], T]:
        def function(arguments: Nest) -> T:
            @tf.custom_gradient
            def on_leaves(*leaves: Array) -> tuple[T, Nest]:
                results, saved = forward(tf.nest.pack_sequence_as(arguments, leaves))

                def of_leaves(*gradients: Array) -> list[Array]:
                    dense: Nest = list(map(tf.convert_to_tensor, gradients))
                    return tf.nest.flatten(backward(saved, dense))

                return results, of_leaves

            return on_leaves(*tf.nest.flatten(arguments))

        return function

    def gradient(
        self, function: Callable[[list[Array]], tuple[Array, T]], weights: list[Array]
    ) -> tuple[list[Array], T]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss, rest = function(weights)
        return dense_gradients(tape, loss, weights), rest


def dense_gradients(tape: tf.GradientTape, loss: Array, weights: list[Array]) -> list[Array]:
    gradients = tape.gradient(loss, weights, unconnected_gradients="zero") if weights else []
    return [tf.convert_to_tensor(gradient) for gradient in gradients]


BACKEND = TensorFlowBackend()
