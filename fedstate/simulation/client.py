"""How a simulated client trains."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping

import attrs

from fedstate import optimizers
from fedstate.data.federated import FederatedData
from fedstate.models.base import Model
from fedstate.server.updates import plain_id
from fedstate.settings import checked, flag, instance, real, whole


def _class_weights(
    name: str, value: Mapping[Hashable, float]
) -> tuple[tuple[Hashable, float], ...]:
    """As pairs, which cannot change."""
    pairs = dict(instance(name, value, (Mapping, tuple), "{0: 1, 1: 20}")).items()
    return tuple(sorted(((plain_id(k), real(f"{name}[{k!r}]", x)) for k, x in pairs), key=repr))


@attrs.frozen
class Client:
    """Local training. The optimizer's state starts afresh each round.

    Attributes:
        optimizer: One of `fs.optimizers`.
        batch_size: Rows a step; the last batch of an epoch may be short. None takes all rows.
        epochs: Passes over the client's rows.
        shuffle: Whether each epoch takes the rows in a new order.
        proximal: FedProx's mu: adds mu / 2 * |weights - server's weights|^2 to what is minimised.
        clip_norm: Scales each gradient down to this L2 norm over all weights.
        max_steps: The most steps that a client takes in a round.
        class_weight: `{class: weight}` for the training loss, as in Keras's `fit`.
    """

    optimizer: optimizers.Optimizer = checked(
        optimizers.valid_optimizer, "fs.optimizers.sgd(0.1)", default=optimizers.sgd(0.1)
    )
    batch_size: int | None = checked(whole, 1, optional=True, default=10)
    epochs: int = checked(whole, 1, default=1)
    shuffle: bool = checked(flag, default=True)
    proximal: float = checked(real, default=0.0, kw_only=True)
    clip_norm: float | None = checked(
        real, 0, math.inf, "()", optional=True, default=None, kw_only=True
    )
    max_steps: int | None = checked(whole, 1, optional=True, default=None, kw_only=True)
    class_weight: Mapping[Hashable, float] | tuple[tuple[Hashable, float], ...] | None = checked(
        _class_weights, optional=True, default=None, kw_only=True
    )

    def weighted(self, data: FederatedData, model: Model) -> FederatedData:
        """The data with the sample weights that `class_weight` asks for."""
        if not self.class_weight:
            return data
        is_sparse = any(rule and rule.is_whole for rule in model.label_rules)
        return data.with_class_weights([*dict(self.class_weight).items()], is_sparse)
