"""Compiles the kernels, and keeps them on disk."""

from __future__ import annotations

import contextlib
import pathlib
from collections.abc import Callable
from typing import TypeVar

import numba
import xxhash
from numba.core import caching

Function = TypeVar("Function", bound=Callable[..., object])

# The kernels allocate nothing, so they need no reference counts.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
# Numba looks for changes only in a kernel's own file, but it holds code of the others too.
_SOURCES = xxhash.xxh32_hexdigest(
    b"".join(map(pathlib.Path.read_bytes, sorted(pathlib.Path(__file__).parent.glob("*.py"))))
)


class _Cache(caching.FunctionCache):
    """Loads a kernel without first importing all of Numba's library, which none of ours calls."""

    def load_overload(self, sig: object, target_context: object) -> object:
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def kernel(function: Function) -> Function:
    """For a function that Python calls. It is cached beside its source, or in the user's cache."""
    function.__qualname__ += f"_{_SOURCES}"
    compiled = numba.njit(function, **_OPTIONS)
    with contextlib.suppress(RuntimeError):  # Neither folder can be written to.
        compiled._cache = _Cache(function)
    return compiled


def subroutine(function: Function) -> Function:
    """For a function that only kernels call."""
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)
