"""A PyTorch module's tensors by their `state_dict` names. It does not import PyTorch."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple, TypeAlias

from fedstate.backends import Array
from fedstate.state import leaves
from fedstate.state.keras_internals import is_layer

# A `torch.nn.Module`. PyTorch is optional.
TorchModule: TypeAlias = Any


class Tensors(NamedTuple):
    """Parameters that train; buffers and frozen ones; and the first name for each tied other."""

    trainable: dict[str, Array]
    non_trainable: dict[str, Array]
    aliases: dict[str, str]


def is_module(value: object) -> bool:
    """A Keras layer on PyTorch is one too, but has Keras's weights."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module) and not is_layer(value)


def tensors_of(module: TorchModule) -> Tensors:
    """The module's own, uncopied."""
    torch = sys.modules["torch"]
    own = {k: x for k, x in module.state_dict(keep_vars=True).items() if torch.is_tensor(x)}
    if lazy := [k for k, x in own.items() if torch.nn.parameter.is_lazy(x) or x.is_meta]:
        raise ValueError(f"{lazy[0]!r} has no values yet: load the module, or call it on a batch")
    names, found = list(own), Tensors({}, {}, {})
    tied = leaves.ties(list(own.values()))
    for index, (name, tensor) in enumerate(own.items()):
        if index in tied:
            found.aliases[name] = names[tied[index]]
        else:
            trains = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
            (found.trainable if trains else found.non_trainable)[name] = tensor
    return found
