"""PyTorch: for modules, and for tensors on a GPU. Operations run as they are called."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
import optree
import torch

from fedstate.backends.base import Array, Device, Nest, T
from fedstate.backends.compiled import CompiledBackend, Repeater, Turn
from fedstate.backends.cpu.backend import BACKEND as NUMPY
from fedstate.backends.kernels import Rows
from fedstate.backends.tiles import Spec
from fedstate.backends.torch import tensors
from fedstate.backends.torch.operations import OPERATIONS
from fedstate.backends.torch.replay import Replay

# A tensor has no flag for read-only. These are the ones that we made, and that states may share.
_FROZEN: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


class _Modes(threading.local):
    is_vectorized = is_uncompiled = False


_MODES = _Modes()


class TorchBackend(CompiledBackend):
    """Each device has its own, which makes its new tensors there."""

    name = "torch"
    is_eager, fuses = True, False

    def __init__(self, device: Device = "cpu") -> None:
        self.device = torch.device(device)
        self.use_numpy_names(types.SimpleNamespace(**vars(torch) | OPERATIONS))

    def at(self, device: Device) -> TorchBackend:
        return self if device == self.device else _backend_at(device)

    def cast(self, value: Array, dtype: np.dtype) -> Array:
        kind = tensors.torch_dtype(dtype)
        if isinstance(value, torch.Tensor):
            return value if value.dtype is kind else value.to(kind)
        if isinstance(value, (int, float)):
            return torch.full((), value, dtype=kind, device=self.device)
        return tensors.from_numpy(np.array(value, dtype)).to(self.device)

    def positions(self, vector: Array) -> Array:
        return torch.arange(vector.shape[0], dtype=torch.int32, device=self.device)

    def dtype(self, array: Array) -> np.dtype:
        kind = array.dtype
        return tensors.numpy_dtype(kind) if isinstance(kind, torch.dtype) else kind

    def to_numpy(self, array: Array) -> np.ndarray:
        return tensors.to_numpy(array)

    def views(self, arrays: Sequence[Array]) -> list[np.ndarray] | None:
        try:
            return list(map(torch.Tensor.numpy, arrays))
        except (RuntimeError, TypeError):
            return None

    def address(self, array: Array) -> Hashable:
        place = array.device, array.data_ptr(), array.dtype, array.shape, array.stride()
        return place if array.numel() else None

    def place_like(self, value: Array, model: Array) -> Array:
        return self.place(value, model.device)

    def snapshot(self, array: Array) -> Array:
        return array.detach().clone()

    def may_change(self, array: Array) -> bool:
        return _FROZEN.get(id(array)) is not array

    def freeze(self, array: Array) -> None:
        _FROZEN[id(array)] = array

    def in_host_memory(self, array: Array) -> bool:
        return bool(array.is_cpu)

    def computing_on(self, specs: Sequence[Spec]) -> contextlib.AbstractContextManager[object]:
        return self.on(self.device)

    def compile(
        self, function: Callable[..., T], static: Sequence[int] = (), xla: bool | None = None
    ) -> Callable[..., T]:
        """Only turns NumPy's arrays into tensors. What `repeater` gives is traced."""
        return lambda *arguments: function(*self.as_arrays(arguments))

    def as_arrays(self, nest: T) -> T:
        def tensor(leaf: Array) -> Array:
            is_numpy = isinstance(leaf, (np.ndarray, np.generic)) and not leaf.dtype.hasobject
            return self.place(leaf, self.device) if is_numpy else leaf

        return optree.tree_map(tensor, nest)  # type: ignore[arg-type,return-value]

    def cond(self, condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return NUMPY.cond(condition, if_true, if_false)

    def while_loop(self, condition: Callable[[T], Array], body: Callable[[T], T], start: T) -> T:
        return NUMPY.while_loop(condition, body, start)

    def repeater(self, turn: Turn) -> Repeater:
        plain, traced = super().repeater(turn), Replay(turn, self.device)
        return lambda *arguments: (plain if _MODES.is_uncompiled else traced)(*arguments)

    def normal(self, key: Array, shape: Sequence[int], dtype: np.dtype) -> Array:
        words = self.to_numpy(torch.as_tensor(key))
        if self.device.type == "cpu":  # There PyTorch's generator reads only 32 bits of a seed.
            return self.cast(NUMPY.normal(words, shape, dtype), dtype)
        generator = torch.Generator(self.device).manual_seed(int(words[:2].view(np.uint64)[0]))
        kind = tensors.torch_dtype(dtype)
        return torch.randn(shape, generator=generator, dtype=kind, device=self.device)

    def keep(self, rows: Rows, mask: Array) -> Rows:
        return rows if mask.all() else super().keep(rows, mask)

    def weighted_sum(
        self,
        rows: Rows,
        factors: Array,
        base: Sequence[Array] | None = None,
        base_factor: Array = 1,
    ) -> list[Array]:
        """As products, which need no scaled copy of the clients."""
        shares = {kind: factors.to(kind) for kind in {leaf.dtype for leaf in rows}}
        sums = [torch.mv(_flat(x).T, shares[x.dtype]).view(x.shape[1:]) for x in rows]
        if base is not None:
            scale = torch.as_tensor(base_factor, device=self.device)
            sums = [new.addcmul_(old, scale) for new, old in zip(sums, base, strict=True)]
        return sums

    def squared_norms(self, rows: Rows, start: Array) -> Array:
        norms = [torch.linalg.vector_norm(_flat(leaf), dim=1) for leaf in rows]
        return start + torch.stack(norms).to(start.dtype).square().sum(0) if rows else start

    def devices(self, kind: str) -> list[Device]:
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        return {"cpu": [torch.device("cpu")], "gpu": gpus}.get(kind, [])

    def device_kind(self, device: Device) -> str:
        return "cpu" if device.type == "cpu" else "gpu"

    @contextlib.contextmanager
    def on(self, device: Device) -> Iterator[None]:
        """Our own arithmetic needs no gradient, and the caller's autocast must not round it."""
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            yield

    def one_core_each(self) -> contextlib.AbstractContextManager[object]:
        return _ONE_CORE_EACH

    def place(self, value: Array, device: Device) -> Array:
        if not isinstance(value, torch.Tensor):
            value = tensors.from_numpy(value)
        return (value.detach() if value.requires_grad else value).to(device)

    def free_memory(self, device: Device) -> int | None:
        if device.type != "cuda":
            return None
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    def uncompiled(self) -> contextlib.AbstractContextManager[object]:
        return _mode("is_uncompiled")

    def map(self, function: Callable[[Nest], Nest], rows: Nest, like: Callable[[], Nest]) -> Nest:
        leaves, structure = optree.tree_flatten(rows)
        each = zip(*map(torch.unbind, leaves), strict=True)
        results = [function(structure.unflatten(row)) for row in each]
        return optree.tree_map(lambda *parts: torch.stack(parts), *results)

    def vectorize(self, function: Callable[[Nest], Nest], rows: Nest) -> Nest:
        (leaves, structure), found = optree.tree_flatten(rows), []

        def on_leaves(*row: Array) -> list[Array]:
            results, result_structure = optree.tree_flatten(function(structure.unflatten(row)))
            found.append(result_structure)
            return results

        with _mode("is_vectorized"):
            results = torch.vmap(on_leaves)(*leaves)
        return found[0].unflatten(results)

    def switch(self, index: Array, branches: Sequence[Callable[[], T]]) -> T:
        return branches[int(index)]()

    def place_of_rank(self, vector: Array, rank: int) -> Array:
        # `topk` takes equal values in any order.
        least = torch.topk(vector, rank, sorted=False).values.amin()
        ties = torch.cumsum(vector == least, 0)
        place = self.count(ties < rank - self.count(vector > least))
        return self.minimum(place, vector.shape[0] - 1)

    def gradient(
        self, function: Callable[[list[Array]], tuple[Array, T]], weights: list[Array]
    ) -> tuple[list[Array], T]:
        if _MODES.is_vectorized:
            result: tuple[list[Array], T] = torch.func.grad(function, has_aux=True)(weights)
            return result
        # Plain autograd is faster, and lets a module use hooks and checkpointing.
        own = [weight.detach().requires_grad_() for weight in weights]
        with torch.enable_grad():
            loss, rest = function(own)
        found = torch.autograd.grad(loss, own, materialize_grads=True)
        return [x.to_dense() for x in found], optree.tree_map(torch.detach, rest)  # type: ignore[arg-type,return-value]


class _OneCoreEach:
    """The number of threads is a setting of each thread, but new threads take the last one set."""

    def __init__(self) -> None:
        self._lock, self._users, self._before = threading.Lock(), 0, 1

    def __enter__(self) -> None:
        with self._lock:
            own = torch.get_num_threads()
            self._users, self._before = self._users + 1, self._before if self._users else own
            torch.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            torch.set_num_threads(self._before)


def _flat(leaf: Array) -> Array:
    return leaf.reshape(len(leaf), leaf.shape[1:].numel())


@contextlib.contextmanager
def _mode(name: str) -> Iterator[None]:
    before = getattr(_MODES, name)
    setattr(_MODES, name, True)
    try:
        yield
    finally:
        setattr(_MODES, name, before)


@functools.cache
def _backend_at(device: Device) -> TorchBackend:
    return BACKEND if device.type == "cpu" else TorchBackend(device)


_ONE_CORE_EACH = _OneCoreEach()
BACKEND = TorchBackend()
