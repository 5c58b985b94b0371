"""Runs a loop's turn as the plain operations that one trace of it recorded.

That saves the Python of the module, of autograd and of `vmap` in every step, and needs no compiler.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable

import optree
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fedstate.backends.base import Array, Device, Nest
from fedstate.backends.compiled import Turn
from fedstate.backends.torch.cuda_graphs import GraphedLoop, Program
from fedstate.backends.torch.rewriting import fold_constants, fuse_updates

# PyTorch's tracer keeps some of its state for the whole process.
_TRACING = threading.RLock()


class Replay:
    """As `CompiledBackend.repeater`. It traces once for each form of its arguments."""

    def __init__(self, turn: Turn, device: Device) -> None:
        self._turn, self._device = turn, device
        self._programs: dict[Hashable, Program] = {}
        self._graphed: dict[Hashable, GraphedLoop] = {}

    def __call__(self, count: Array, start: Nest, given: Nest) -> Nest:
        if not (count := int(count)):
            return start
        carry, carried = optree.tree_flatten(start)
        constants, fixed = optree.tree_flatten(given)
        constants = [x.detach() for x in constants]
        key = carried, fixed, *((x.dtype, x.shape, x.stride()) for x in (*carry, *constants))
        if key in self._graphed:
            return carried.unflatten(self._graphed[key](count, carry, constants))

        def flat(index: Array, carry: list[Array], constants: list[Array]) -> list[Array]:
            new = self._turn(index, carried.unflatten(carry), fixed.unflatten(constants))
            return carried.flatten_up_to(new)

        # Copies, which the program updates in place.
        carry = [_laid_out(x.to(x.dtype, copy=True)) for x in carry]
        indexes = torch.arange(count, dtype=torch.int32, device=self._device).unbind()
        if key not in self._programs:
            with _TRACING:
                if key not in self._programs:
                    self._programs[key] = _traced(flat, indexes[0], carry, constants)
        program = self._programs[key]
        for index in indexes:
            carry = list(program(index, *carry, *constants))
        if self._device.type == "cuda":
            self._graphed[key] = GraphedLoop(program, constants)
        return carried.unflatten(carry)


def _laid_out(tensor: Array) -> Array:
    """A CPU multiplies a few rows by a layer's matrix faster if that lies transposed."""
    if tensor.ndim == 3 and tensor.is_cpu:
        return tensor.mT.contiguous().mT
    return tensor.contiguous()


def _traced(
    flat: Callable[..., list[Array]], index: Array, carry: list[Array], constants: list[Array]
) -> Program:
    def turn(index: Array, *rest: Array) -> list[Array]:
        return flat(index, list(rest[: len(carry)]), list(rest[len(carry) :]))

    program = make_fx(turn)(index, *carry, *constants)
    program.graph.eliminate_dead_code()
    fold_constants(program)
    output = program.graph.output_node()
    old = program.graph.find_nodes(op="placeholder")[1 : 1 + len(carry)]
    new = fuse_updates(program.graph, old, list(output.args[0]))
    with program.graph.inserting_before(output):
        # The recorded views hold only for the strides that they were recorded with.
        for place, (node, tensor) in enumerate(zip(new, carry, strict=True)):
            if node.meta["val"].stride() != tensor.stride():
                new[place] = program.graph.call_function(_laid_out, (node,))
    output.args = (new,)
    program.recompile()
    forward: Program = program.forward
    return forward
