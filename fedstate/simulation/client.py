"""How a simulated client trains."""

from __future__ import annotations

import math

import attrs

from fedstate import optimizers
from fedstate.settings import checked, flag, instance, real, whole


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
    """

    optimizer: optimizers.Optimizer = checked(
        instance, optimizers.Optimizer, "fs.optimizers.sgd(0.1)", default=optimizers.sgd(0.1)
    )
    batch_size: int | None = checked(whole, 1, optional=True, default=10)
    epochs: int = checked(whole, 1, default=1)
    shuffle: bool = checked(flag, default=True)
    proximal: float = checked(real, default=0.0, kw_only=True)
    clip_norm: float | None = checked(
        real, 0, math.inf, "()", optional=True, default=None, kw_only=True
    )
    max_steps: int | None = checked(whole, 1, optional=True, default=None, kw_only=True)
