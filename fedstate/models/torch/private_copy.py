"""A copy of a user's module that can be called with any weights, and changes none."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import nn

from fedstate.backends import Array, Backend, Nest, draws
from fedstate.state.torch_modules import TorchModule, tensors_of

BatchNorm = nn.modules.batchnorm._BatchNorm


def copy_of(ops: Backend, module: TorchModule, device: torch.device) -> TorchModule:
    """It shares the module's weights, and has its other buffers on the device."""
    indexes, shared = _indexes(ops, module), dict[int, Nest]()
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        is_weight = (ops.address(tensor) or id(tensor)) in indexes
        shared[id(tensor)] = tensor if is_weight else tensor.detach().to(device, copy=True)
    for part in module.modules():
        # What a hook or the last call has left behind cannot be copied while it has a graph.
        left = (x for x in vars(part).values() if torch.is_tensor(x) and not x.is_leaf)
        shared |= {id(tensor): tensor.detach() for tensor in left}
    return copy.deepcopy(module, shared)


def _indexes(ops: Backend, module: TorchModule) -> dict[Hashable, int]:
    """Each weight's, by where it lies."""
    trainable, others, _ = tensors_of(module)
    weights = [*trainable.values(), *others.values()]
    return {ops.address(x) or id(x): index for index, x in enumerate(weights)}


class PrivateCopy:
    """For one thread at a time. It holds the original's weights, but never computes with them.

    Attributes:
        module: The copy.
    """

    def __init__(self, ops: Backend, original: TorchModule, device: torch.device) -> None:
        self.module, self._ops = copy_of(ops, original, device), ops
        indexes = _indexes(ops, original)
        self._slots = {
            name: indexes[key]
            for prefix, part in self.module.named_modules()
            for name, x in itertools.chain(
                part.named_parameters(prefix, False, False),
                part.named_buffers(prefix, False, False),
            )
            if (key := ops.address(x) or id(x)) in indexes
        }
        self._arguments = inspect.signature(self.module.forward).parameters
        self._is_training: bool | None = None
        self._seed, self._draws = None, itertools.count()
        for part in self.module.modules():
            if type(part).forward is nn.Dropout.forward:
                part.forward = functools.partial(self._dropout, part)
            elif isinstance(part, BatchNorm) and part.track_running_stats:
                part.forward = functools.partial(_normalised, part, part.forward)

    def __call__(self, weights: Sequence[Array], x: Nest, seed: Array) -> tuple[Nest, list[Array]]:
        """The outputs, and the weights with any buffer that the module replaced.

        Without a `seed`, it is in inference mode.
        """
        if self._is_training is not (is_training := seed is not None):
            self.module.train(is_training)
            self._is_training = is_training
        self._seed, self._draws = seed, itertools.count()
        named = {name: weights[index] for name, index in self._slots.items()}
        outputs = torch.func.functional_call(
            self.module, named, *self._spread(x), tie_weights=False
        )
        after = list(weights)
        for name, index in self._slots.items():
            after[index] = after[index] if named[name] is weights[index] else named[name]
        return outputs, after

    def _spread(self, x: Nest) -> tuple[tuple[Nest, ...], Mapping[str, Nest]]:
        """A dict or a list gives several arguments, unless `forward` has only one for it."""
        kinds = [argument.kind for argument in self._arguments.values()]
        if isinstance(x, Mapping):
            is_open = (
                kinds[:1] == [inspect.Parameter.VAR_KEYWORD]
                or inspect.Parameter.VAR_POSITIONAL in kinds
            )
            return ((), x) if is_open or not self._arguments.keys().isdisjoint(x) else ((x,), {})
        is_spread = isinstance(x, list) and (
            len(kinds) >= len(x) or inspect.Parameter.VAR_POSITIONAL in kinds
        )
        return (tuple(x) if is_spread else (x,)), {}

    def _dropout(self, layer: nn.Dropout, values: Array) -> Array:
        """From the client's own seed, so that it depends on no thread and on no other client."""
        if not layer.training or not layer.p or self._seed is None:
            return values
        ops, seed = self._ops, self._seed
        key = draws.words(ops, seed[0] + next(self._draws), seed[1])
        counters = torch.arange(values.numel(), dtype=torch.int32, device=values.device)
        kept = draws.uniform(ops, key, counters).view(values.shape) >= layer.p
        return values * (kept * (1 / (1 - layer.p) if layer.p < 1 else 0.0)).to(values.dtype)


def _normalised(layer: TorchModule, stock: Callable[[Array], Array], values: Array) -> Array:
    """A last batch of one value has no variance. PyTorch would raise; we use the running one."""
    if not layer.training or values.numel() > layer.num_features:
        return stock(values)
    layer.training = False
    try:
        return stock(values)
    finally:
        layer.training = True
