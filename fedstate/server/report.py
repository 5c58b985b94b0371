"""What a round tells its caller."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sized
from typing import TypeAlias, TypeVar

import attrs

from fedstate.backends import Nest

T = TypeVar("T")
# A client's name. It may be of any hashable type.
ClientId: TypeAlias = Hashable
# A Python number, a list of numbers or a list of client ids: whichever the rule or metric gives.
Measurement: TypeAlias = Nest


def _count(by_client: Sized) -> str:
    return f"<{len(by_client)} clients>"


@attrs.frozen
class Report:
    """What happened in a round.

    Attributes:
        round_num: The new state's `round_num`.
        dropped: For each client that was left out, by id, the reason.
        skipped: Why weights and optimizer state stayed as they were, or None.
        measurements: What the aggregator measured; empty if the round was skipped.
        metrics: In a simulation, the loss and metrics of training, over all clients that counted.
        client_metrics: In a simulation, the same for each of those clients, by id.
        evaluation: In `Simulation.run`, the metrics on `eval_data`, if this round was evaluated.
        staleness: On a server, how many rounds old each client's update was, by id.
        bytes_up: In a simulation, what all clients sent.
        bytes_down: What they received: all that changes from round to round.
    """

    round_num: int
    dropped: dict[Hashable, str] = attrs.Factory(dict)
    skipped: str | None = None
    measurements: dict[str, Measurement] = attrs.Factory(dict)
    metrics: dict[str, Measurement] = attrs.Factory(dict)
    client_metrics: dict[Hashable, dict[str, Measurement]] = attrs.field(factory=dict, repr=_count)
    evaluation: dict[str, Measurement] = attrs.Factory(dict)
    staleness: dict[Hashable, int] = attrs.field(factory=dict, repr=_count)
    bytes_up: int | None = None
    bytes_down: int | None = None


def with_free_names(
    values: Mapping[str, T], is_taken: Callable[[str], bool], prefix: str = "aggregator_"
) -> dict[str, T]:
    """With `prefix` before each name that something else has, so that neither is overwritten."""

    def free(name: str) -> str:
        new = name
        while is_taken(new) or (new != name and new in values):
            new = prefix + new
        return new

    return {free(name): value for name, value in values.items()}
