"""JAX: for Keras 3 on JAX, and for JAX arrays on an accelerator."""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
from collections.abc import Callable, Sequence

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from fedstate.backends import dtypes
from fedstate.backends.base import Array, Device, Nest, T
from fedstate.backends.compiled import GraphBackend, Trace
from fedstate.backends.tiles import Spec

# It left `jax.experimental` in 0.8, and TFF needs an older one.
_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64
# Before each write JAX reads all entries' ages, so the cache takes few and only slow programs.
_CACHE_BYTES, _CACHED_SECONDS = 128 << 20, 0.2


class JaxBackend(GraphBackend):
    name = "jax"

    def __init__(self) -> None:
        self.use_numpy_names(jnp)
        self.matmul = functools.partial(jnp.matmul, precision="highest")
        self.take = functools.partial(jnp.take, mode="clip")

    def cast(self, value: Array, dtype: np.dtype) -> Array:
        return jnp.asarray(value, dtype)

    def same_bits(self, a: Array, b: Array) -> Array:
        return jnp.equal(*(jnp.asarray(x).view(f"i{x.dtype.itemsize}") for x in (a, b)))

    def positions(self, vector: Array) -> Array:
        return jnp.arange(len(vector), dtype=np.int32)

    def working_dtype(self, dtype: np.dtype) -> np.dtype:
        return np.dtype(jax.dtypes.canonicalize_dtype(super().working_dtype(dtype)))

    def place_like(self, value: Array, model: Array) -> Array:
        if not self.is_traced(model) and _is_held_by(value, model.sharding.device_set):
            return value
        with self.computing_on([self.spec(model)]):
            if self.is_traced(model) or not model.committed or model.shape != value.shape:
                return jnp.asarray(value)
            return jax.device_put(value, model.sharding)

    def snapshot(self, array: Array) -> Array:
        # Arrays are immutable, but `Model.fit` donates their buffers, and on a CPU one may share
        # memory with the NumPy array that it was made from.
        with self.computing_on([self.spec(array)]):
            return jax.block_until_ready(jnp.copy(array))

    def is_traced(self, array: Array) -> bool:
        return isinstance(array, jax.core.Tracer)

    def in_host_memory(self, array: Array) -> bool:
        return not self.is_traced(array) and all(d.platform == "cpu" for d in array.devices())

    def computing_on(self, specs: Sequence[Spec]) -> contextlib.AbstractContextManager[object]:
        if any(spec.dtype.itemsize == 8 or dtypes.is_integer(spec.dtype) for spec in specs):
            return _enable_x64(True)
        return contextlib.nullcontext()

    def compile(
        self, function: Callable[..., T], static: Sequence[int] = (), xla: bool | None = None
    ) -> Callable[..., T]:
        return jax.jit(function, static_argnums=static)

    def cond(self, condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return jax.lax.cond(condition, if_true, if_false)

    def while_loop(self, condition: Callable[[T], Array], body: Callable[[T], T], start: T) -> T:
        return jax.lax.while_loop(condition, body, start)

    def normal(self, key: Array, shape: Sequence[int], dtype: np.dtype) -> Array:
        words = jax.lax.bitcast_convert_type(key[:2], np.uint32)
        return jax.random.normal(jax.random.wrap_key_data(words, impl="threefry2x32"), shape, dtype)

    def devices(self, kind: str) -> list[Device]:
        try:
            return list(jax.local_devices(backend=kind))
        except RuntimeError:
            return []

    def device_kind(self, device: Device) -> str:
        return str(device.platform)

    def on(self, device: Device) -> contextlib.AbstractContextManager[object]:
        return jax.default_device(device)

    def place(self, value: Array, device: Device) -> Array:
        if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
            raise ValueError(
                f"JAX cannot hold {value.dtype} values unless jax_enable_x64 is set, "
                "and would narrow them"
            )
        return value if _is_held_by(value, {device}) else jax.device_put(value, device)

    def free_memory(self, device: Device) -> int | None:
        stats = device.memory_stats() or {}
        return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None

    def reuse_compilations(self) -> None:
        """In JAX's own cache, unless the user has set that up or turned it off."""
        config: Nest = jax.config
        if config.jax_compilation_cache_dir is not None or not config.jax_enable_compilation_cache:
            return
        folder = pathlib.Path(
            os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fedstate"
        )
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Processes that compile together would wait for one that found the program.
        if os.access(folder, os.W_OK) and jax.process_count() == 1:
            config.update("jax_compilation_cache_dir", str(folder))
            config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
            config.update("jax_persistent_cache_min_compile_time_secs", _CACHED_SECONDS)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, (RuntimeError, ValueError)) and "RESOURCE_EXHAUSTED" in str(error)

    def working_bytes(self, compiled: Nest, *arguments: Nest) -> int | None:
        # The call that follows finds this compilation in JAX's cache.
        memory = compiled.lower(*arguments).compile().memory_analysis()
        return memory and memory.temp_size_in_bytes + memory.output_size_in_bytes

    def uncompiled(self) -> contextlib.AbstractContextManager[object]:
        return jax.disable_jit()

    def trace(self, function: Callable[..., Nest], *arguments: Nest) -> Trace:
        program, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        values = [value.aval for equation in program.eqns for value in equation.outvars]
        return Trace(results, sum(v.size * v.dtype.itemsize for v in values if hasattr(v, "size")))

    def map(self, function: Callable[[Nest], Nest], rows: Nest, like: Callable[[], Nest]) -> Nest:
        return jax.lax.map(function, rows)

    def vectorize(self, function: Callable[[Nest], Nest], rows: Nest) -> Nest:
        return jax.vmap(function)(rows)

    def switch(self, index: Array, branches: Sequence[Callable[[], T]]) -> T:
        return jax.lax.switch(index, branches)

    def place_of_rank(self, vector: Array, rank: int) -> Array:
        # Without the barrier XLA merges the two slices, and then sorts the whole vector.
        return jax.lax.optimization_barrier(jax.lax.top_k(vector, rank))[1][-1]

    def accumulate(
        self,
        step: Callable[[T, Nest], T],
        start: T,
        rows: Nest,
        reverse: bool = False,
        unroll: int = 1,
    ) -> T:
        def twice(last: T, row: Nest) -> tuple[T, T]:
            return (new := step(last, row)), new

        return jax.lax.scan(twice, start, rows, reverse=reverse, unroll=unroll)[1]

    def with_gradient(
        self, forward: Callable[[Nest], tuple[T, Nest]], backward: Callable[[Nest, T], Nest]
    ) -> Callable[[Nest], T]:
        function = jax.custom_vjp(lambda arguments: forward(arguments)[0])
        function.defvjp(forward, lambda saved, gradients: (backward(saved, gradients),))
        return function

    def gradient(
        self, function: Callable[[list[Array]], tuple[Array, T]], weights: list[Array]
    ) -> tuple[list[Array], T]:
        return jax.grad(function, has_aux=True)(weights)


def _is_held_by(value: Array, devices: set[Device]) -> bool:
    """Whether `value` is an array that stays on this one device, and so needs no placing."""
    is_array = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_array and value.committed and len(devices) == 1 and value.devices() == devices


BACKEND = JaxBackend()
