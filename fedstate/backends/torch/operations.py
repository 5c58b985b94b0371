"""The operations whose names or arguments in PyTorch are not NumPy's."""

from __future__ import annotations

from collections.abc import Callable

import torch

from fedstate.backends.base import Array


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(array: Array, axis: int | tuple[int, ...] | None = None) -> Array:
        if axis == () or not array.ndim:
            return array
        return function(array, tuple(range(array.ndim)) if axis is None else axis)

    return reduce


def _bound(function: Callable[..., Array], side: str) -> Callable[..., Array]:
    """Either argument may be a number."""

    def bounded(a: Array, b: Array) -> Array:
        a, b = (a, b) if isinstance(a, torch.Tensor) else (b, a)
        return function(a, b) if isinstance(b, torch.Tensor) else torch.clamp(a, **{side: b})

    return bounded


def _take(array: Array, indices: Array, axis: int = 0) -> Array:
    axis %= array.ndim
    if isinstance(indices, int):
        return array.select(axis, indices)
    if axis == 0 and array.ndim > 1 and array.numel() and array.is_contiguous():
        # Under `vmap` this still copies whole rows, where `index_select` gathers value by value.
        rows = torch.nn.functional.embedding(indices, array.flatten(1))
        return rows.view(*indices.shape, *array.shape[1:])
    if indices.ndim == 1:
        return array.index_select(axis, indices.long())
    shape = *array.shape[:axis], *indices.shape, *array.shape[axis + 1 :]
    return array.index_select(axis, indices.long().reshape(-1)).reshape(shape)


def _matmul(a: Array, b: Array) -> Array:
    """In full precision, also where the user lets a GPU round the factors of float32 products."""
    is_rounded = a.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return (a.double() @ b.double()).to(a.dtype) if is_rounded else a @ b


OPERATIONS: dict[str, Callable[..., Array]] = {
    "equal": torch.eq,
    "minimum": _bound(torch.minimum, "max"),
    "maximum": _bound(torch.maximum, "min"),
    "rint": torch.round,
    "right_shift": torch.bitwise_right_shift,
    "sum": _reduction(torch.sum),
    "mean": _reduction(torch.mean),
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    "all": _reduction(torch.all),
    "any": _reduction(torch.any),
    "cumsum": lambda array, axis=0: torch.cumsum(array, axis, dtype=array.dtype),
    "sort": lambda array, axis=-1: torch.sort(array, axis).values,
    "argsort": lambda array, axis=-1: torch.argsort(array, dim=axis, stable=True),
    "take": _take,
    "matmul": _matmul,
    "expand_dims": torch.unsqueeze,
    "transpose": lambda array, axes=None: array.permute(axes or [*range(array.ndim)][::-1]),
}
