"""What clients contribute to a round, and what the server holds for each part of that."""

from __future__ import annotations

from typing import NamedTuple

from fedstate.aggregators.order_statistics import Median
from fedstate.backends import NUMPY, Array, Nest
from fedstate.backends.tiles import Spec
from fedstate.folds.aggregator import Aggregator
from fedstate.folds.transform import Transform
from fedstate.optimizers import Optimizer
from fedstate.server.layout import NON_TRAINABLE, TRAINABLE, Layout


class Channel(NamedTuple):
    """Some leaves that every client sends, and how they are combined.

    The clients' deltas pass `transforms` and `aggregator`. The optimizer takes the result as its
    step; without one, it is added to the server's values, or stands alone if there are none.

    Attributes:
        name: The key of its values in `Contributions`, `ServerInputs` and a fold's outcome.
        specs: The types of its leaves.
        aggregator: None only screens the clients, and leaves the server's values as they are.
        optimizer: See above.
        transforms: See above.
        takes_deltas: Whether clients send deltas, in working dtypes, although it has values.
    """

    name: str
    specs: tuple[Spec, ...]
    aggregator: Aggregator | None
    optimizer: Optimizer | None = None
    transforms: tuple[Transform, ...] = ()
    takes_deltas: bool = False


class ChannelState(NamedTuple):
    """The server's side of a channel. Where `values` is None, the clients send deltas."""

    values: list[Array] | None
    aggregator_state: Nest = ()
    optimizer_state: Nest = ()


class ServerInputs(NamedTuple):
    """What the server brings to a round: its side of each channel, noise keys, its rate, its
    part of the algorithm's memory, and `Context.extras`.
    """

    channels: dict[str, ChannelState]
    keys: Array = None
    rate: Array = None
    algorithm_state: Nest = ()
    extras: Nest = ()


class Contributions(NamedTuple):
    """Some clients: for each channel its leaves with a client axis; their weights; and their
    places in the round. A row of weight 0 is no client.
    """

    channels: dict[str, Nest]
    weights: Array
    positions: Array


class Unstacked(NamedTuple):
    """The same, but each channel has a list of leaves for each client, as they were sent.

    Clients with `scales` sent deltas, which count times those. Theirs are zero in a channel that
    they leave out.
    """

    channels: dict[str, Nest]
    weights: Array
    positions: Array
    scales: Array = None


Clients = Contributions | Unstacked


def model_channels(
    layout: Layout, aggregator: Aggregator, optimizer: Optimizer | None
) -> tuple[Channel, ...]:
    """The channels of a model's weights."""
    specs = {name: tuple(part) for name, part in layout.split(layout.specs).items()}
    trainable = Channel(TRAINABLE, specs[TRAINABLE], aggregator, optimizer)
    if NON_TRAINABLE not in specs:
        return (trainable,)
    rule = guard_of(aggregator)
    return trainable, Channel(NON_TRAINABLE, specs[NON_TRAINABLE], rule)


def first_rule_state(aggregator: Aggregator, layout: Layout) -> Nest:
    return aggregator.initialize_for(NUMPY.working_specs(layout.trainable_specs))


def guard_of(aggregator: Aggregator) -> Aggregator | None:
    """What combines the channels beside the trainable one, under this rule."""
    return {"same": aggregator, "median": Median(), "kept": None}[aggregator.for_non_trainable]
