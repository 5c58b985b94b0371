"""Launches all kernels of a loop's turn at once. One by one, Python would take most of the time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import torch

from fedstate.backends.base import Array

# From a loop's index, the carried tensors and the constant ones, to the next carried ones.
Program = Callable[..., Sequence[Array]]


class GraphedLoop:
    """A CUDA graph reads and writes fixed addresses, so each call copies its arguments to those.

    A constant that has been the same tensor in every call, as the clients' rows, is not copied.
    The program must have run before, on `constants`, so that cuDNN has chosen its kernels.
    """

    def __init__(self, program: Program, constants: Sequence[Array]) -> None:
        self._program, self._constants = program, list(constants)
        self._copied: set[int] = set()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._lock = threading.Lock()

    def __call__(
        self, count: int, carry: Sequence[Array], constants: Sequence[Array]
    ) -> list[Array]:
        with self._lock, torch.cuda.device(carry[0].device):
            for place, (own, given) in enumerate(zip(self._constants, constants, strict=True)):
                if place not in self._copied and own.data_ptr() != given.data_ptr():
                    self._constants[place], self._graph = given.clone(), None
                    self._copied.add(place)
            graph = self._graph or self._captured(carry)
            torch._foreach_copy_(
                [*self._carry, *(self._constants[place] for place in self._copied)],
                [*carry, *(constants[place] for place in self._copied)],
            )
            self._index.zero_()
            for _ in range(count):
                graph.replay()
            return [x.clone() for x in self._carry]

    def _captured(self, carry: Sequence[Array]) -> torch.cuda.CUDAGraph:
        self._carry = [x.clone(memory_format=torch.contiguous_format) for x in carry]
        self._index = torch.zeros((), dtype=torch.int32, device=carry[0].device)
        graph, memory = torch.cuda.CUDAGraph(), set(map(_memory_of, self._carry))
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            results = self._program(self._index, *self._carry, *self._constants)
            pairs = [
                pair for pair in zip(self._carry, results, strict=True) if pair[0] is not pair[1]
            ]
            # A result may be a view of another carried tensor, which is about to be overwritten.
            pairs = [(old, x.clone() if _memory_of(x) in memory else x) for old, x in pairs]
            torch._foreach_copy_(*map(list, zip(*pairs, strict=True)))
            self._index += 1
        self._graph = graph
        return graph


def _memory_of(tensor: Array) -> int:
    return tensor.untyped_storage().data_ptr()
