"""What one call of a module shows of it."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fedstate.backends import Array, Nest
from fedstate.models.torch.private_copy import BatchNorm
from fedstate.state import nests
from fedstate.state.torch_modules import TorchModule


class Findings(NamedTuple):
    """Of a call in training.

    Attributes:
        outputs: What it gave.
        changed: The indexes of the weights that it changed or replaced.
        output_bytes: Of all layers' outputs.
        has_float16: Whether one of those is.
        draws_globally: Whether it used PyTorch's global generator.
        draws_in_python: Whether it used that of Python or NumPy, which a trace would not repeat.
    """

    outputs: Nest
    changed: list[int]
    output_bytes: int
    has_float16: bool
    draws_globally: bool
    draws_in_python: bool


def inspect(
    module: TorchModule,
    call: Callable[[list[Array]], tuple[Nest, list[Array]]],
    weights: Sequence[Array],
    generator: torch.Generator,
) -> Findings:
    """`call` runs the module with the weights that it is given, and may change those."""
    seen: list[tuple[int, torch.dtype]] = []

    def note(_: TorchModule, __: Nest, outputs: Nest) -> None:
        seen.extend((x.nbytes, x.dtype) for x in nests.leaves_of(outputs) if torch.is_tensor(x))

    def python_state() -> Nest:
        return random.getstate(), pickle.dumps(np.random.get_state())

    hooks = [x.register_forward_hook(note) for x in module.modules() if not [*x.children()]]
    copies, before, in_python = [x.clone() for x in weights], generator.get_state(), python_state()
    versions = [x._version for x in copies]
    try:
        outputs, after = call(copies)
    finally:
        for hook in hooks:
            hook.remove()
    changed = [
        index
        for index, (new, old) in enumerate(zip(after, weights, strict=True))
        if new is not copies[index] or new._version != versions[index] or not torch.equal(new, old)
    ]
    return Findings(
        outputs,
        changed,
        sum(size for size, _ in seen),
        any(dtype is torch.float16 for _, dtype in seen),
        not torch.equal(before, generator.get_state()),
        in_python != python_state(),
    )


def first_of(module: TorchModule, kinds: type | tuple[type, ...]) -> str | None:
    """The name of the first layer of such a class."""
    found = (name or type(x).__name__ for name, x in module.named_modules() if isinstance(x, kinds))
    return next(found, None)


def statistics_of(module: TorchModule) -> dict[str, list[Array]]:
    """The buffers of each BatchNorm layer that is in training mode, by its name."""
    layers = ((k, x) for k, x in module.named_modules() if isinstance(x, BatchNorm) and x.training)
    return {name: list(layer.buffers()) for name, layer in layers}


def convolves(module: TorchModule) -> bool:
    return first_of(module, nn.modules.conv._ConvNd) is not None
