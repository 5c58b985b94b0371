"""What differs between NumPy, TensorFlow, JAX and PyTorch, behind one interface."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from fedstate.backends.base import Array, Device, Nest
from fedstate.backends.cpu.backend import BACKEND as NUMPY
from fedstate.backends.kernels import Backend

__all__ = [
    "NUMPY",
    "Array",
    "Backend",
    "Device",
    "Nest",
    "backend_of",
    "named",
    "without_autograph",
]

Function = TypeVar("Function", bound=Callable[..., object])


@functools.cache
def named(name: str) -> Backend:
    """The backend called "numpy", "tensorflow", "jax" or "torch"; imports its framework."""
    folder = "cpu" if name == "numpy" else name
    backend: Backend = importlib.import_module(f"fedstate.backends.{folder}.backend").BACKEND
    return backend


def without_autograph(function: Function) -> Function:
    """As `tf.autograph.experimental.do_not_convert`, which we cannot import here."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def backend_of(value: object) -> Backend:
    """The backend that owns `value`: NumPy for all but the frameworks' arrays."""
    if type(value) is np.ndarray:
        return NUMPY
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return named("torch").at(value.device)
    if (tf := sys.modules.get("tensorflow")) and isinstance(value, (tf.Tensor, tf.Variable)):
        return named("tensorflow")
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        return named("jax")
    return NUMPY
