"""PyTorch's losses, on labels as people hold them, and with padding left out exactly."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from fedstate.backends import Array, Nest
from fedstate.models.label_rules import LabelRule, binary_rule

_BY_CLASS = (nn.CrossEntropyLoss, nn.NLLLoss)
_BINARY = (nn.BCELoss, nn.BCEWithLogitsLoss)
_BY_VALUE = (*_BINARY, nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_CLASSES: dict[Callable[..., Array], Callable[[], nn.Module]] = {
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.nll_loss: nn.NLLLoss,
    functional.binary_cross_entropy: nn.BCELoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    functional.mse_loss: nn.MSELoss,
    functional.l1_loss: nn.L1Loss,
}


class Loss:
    """A user's loss. A stock one becomes a copy that gives a value for each row.

    Attributes:
        function: What is called.
        is_stock: Whether it is one of those.
        is_by_class: Whether it is a cross-entropy over classes.
        is_binary: Whether it is one for each output apart.
        is_sum: Whether a stock loss adds up its values, instead of taking their mean.
    """

    def __init__(self, loss: Nest, device: torch.device) -> None:
        loss = next((kind() for known, kind in _CLASSES.items() if known is loss), loss)
        if isinstance(loss, type):
            raise TypeError(f"loss must be an instance, as {loss.__name__}() is")
        own: Nest = copy.deepcopy(loss).to(device) if isinstance(loss, nn.Module) else loss
        self.function = own
        self.is_by_class, self.is_binary = type(loss) in _BY_CLASS, type(loss) in _BINARY
        self.is_stock = self.is_by_class or type(loss) in _BY_VALUE
        self.is_sum = self.is_stock and self.function.reduction == "sum"
        if self.is_stock:
            self.function.reduction = "none"

    def arguments(self, outputs: Nest, labels: Nest) -> tuple[Nest, Nest]:
        """For a stock loss, in the dtypes and shapes that it needs: it would broadcast [n, 1]
        against [n] without an error. A sequence's classes may be on the last axis.
        """
        if not self.is_stock:
            return outputs, labels
        scores = scores_of(outputs)
        scores = scores.float() if scores.element_size() < 4 else scores
        if scores.numel() == labels.numel() and not (self.is_by_class and labels.ndim == 1):
            return scores, labels.reshape(scores.shape).to(scores.dtype)
        if self.is_by_class and scores.ndim > 1:
            for laid in (scores, scores.movedim(-1, 1)):
                if labels.shape in ((wanted := (len(laid), *laid.shape[2:])), (*wanted, 1)):
                    return laid, labels.reshape(wanted).long()
        raise ValueError(
            f"{type(self.function).__name__} cannot compare outputs of shape "
            f"{list(scores.shape[1:])} with labels of shape {list(labels.shape[1:])} for each row"
        )

    def shares(self, labels: Array) -> Array | None:
        """What each value counts in the mean of a loss by class; None where that is 1."""
        if not self.is_by_class or labels.is_floating_point():
            return None
        counts, weight = labels != self.function.ignore_index, self.function.weight
        return counts if weight is None else counts * weight.take(labels * counts)

    def label_rule(self, outputs: Nest, labels: Nest) -> LabelRule | None:
        if self.is_binary:
            return binary_rule(type(self.function).__name__)
        scores, labels = self.arguments(outputs, labels)
        if not self.is_by_class or labels.is_floating_point():
            return None
        last, ignored = scores.shape[1] - 1, self.function.ignore_index
        demand = f"the module's classes are 0 to {last}, and the loss's ignore_index is {ignored}"
        return LabelRule(0, last, True, ignored, demand)


def scores_of(outputs: Nest) -> Array:
    """A Hugging Face model has them as `logits`."""
    scores = getattr(outputs, "logits", outputs)
    if not torch.is_tensor(scores):
        raise TypeError(
            f"the module gives a {type(outputs).__name__}, and a stock loss or accuracy needs one "
            "tensor: pass a function of outputs and labels"
        )
    return scores
