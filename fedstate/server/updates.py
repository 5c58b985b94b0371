"""What a real client sends."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fedstate.backends import Array, Nest
from fedstate.server.report import ClientId
from fedstate.state import leaves
from fedstate.state.clients.keys import key_of, order_of


@attrs.frozen(eq=False)
class ClientUpdate:
    """What a client sends back. It is neither copied nor changed.

    Attributes:
        model: Its `ModelWeights` after training, or what was given to `from_delta`.
        num_examples: Its weight in a mean. A client with none counts for nothing.
        client_id: Its name in reports; by default its position among the updates.
        base_round: The `round_num` of the state that it began from; by default the present one.
        is_delta: Whether `model` is a difference.
    """

    model: Nest = attrs.field(repr=lambda x: f"<{len(x):,} bytes>" if type(x) is bytes else repr(x))
    num_examples: float
    client_id: ClientId = None
    base_round: int | None = None
    is_delta: bool = attrs.field(default=False, kw_only=True)

    @classmethod
    def from_delta(
        cls,
        delta: Nest,
        num_examples: float,
        client_id: ClientId = None,
        base_round: int | None = None,
    ) -> ClientUpdate:
        """From the client's weights less those that it began from.

        `delta` is `ModelWeights`, a nest of the trainable ones, a mapping by the weights' names, or
        a message of `fs.compression`. Non-trainable weights that it leaves out have not changed.
        """
        return cls(delta, num_examples, client_id, base_round, is_delta=True)


def plain_id(client_id: Array) -> Array:
    """A NumPy scalar or a scalar tensor as the Python value that it holds."""
    if hasattr(client_id, "__array__") and (array := leaves.to_numpy(client_id)).ndim == 0:
        return client_id if array.dtype.kind in "mM" else array.item()
    return client_id


def by_id(updates: Sequence[ClientUpdate]) -> Sequence[ClientUpdate]:
    """In an order that does not depend on the given one, if all have ids. Sums depend on it."""
    if not all(isinstance(x, ClientUpdate) and x.client_id is not None for x in updates):
        return updates
    return sorted(updates, key=lambda update: order_of(key_of(plain_id(update.client_id))))
