"""What a round tells its caller."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sized
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import attrs

from fedstate.backends import Nest
from fedstate.settings import import_extra

if TYPE_CHECKING:
    import pandas

T = TypeVar("T")
# A client's name. It may be of any hashable type.
ClientId: TypeAlias = Hashable
# A Python number, a list of numbers or a list of client ids: whichever the rule or metric gives.
Measurement: TypeAlias = Nest


def _count(by_client: Sized) -> str:
    return f"<{len(by_client)} clients>"


class ByClient(dict[Hashable, dict[str, Measurement]]):
    """`{id: {name: value}}`.

    Attributes:
        rows: Each of those clients' number of rows, by id.
    """

    rows: dict[Hashable, float]

    def to_dataframe(self) -> pandas.DataFrame:
        """A pandas DataFrame with a row for each client, whose first column is `rows`."""
        return _table({"rows": self.rows}, self)


def _table(
    own: Mapping[str, Mapping[Hashable, object]], scores: Mapping[Hashable, dict[str, Measurement]]
) -> pandas.DataFrame:
    """`own` has columns by client. Of those without values, only the first is kept."""
    library = import_extra("pandas", "plot")
    ids = list(dict.fromkeys(itertools.chain(*own.values(), scores)))
    metrics = library.DataFrame([scores.get(client, {}) for client in ids]).to_dict("list")
    filled = {k: list(map(x.get, ids)) for i, (k, x) in enumerate(own.items()) if x or not i}
    columns = filled | with_free_names(metrics, filled.__contains__, "metric_")
    return library.DataFrame(columns, library.Index(ids, name="client", tupleize_cols=False))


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
        rows: The number of examples of each client that trained or was accepted, by id.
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
    rows: dict[Hashable, float] = attrs.field(factory=dict, repr=_count)

    def to_dataframe(self) -> pandas.DataFrame:
        """A pandas DataFrame of the clients: rows, staleness, why dropped, and metrics."""
        own: dict[str, Mapping[Hashable, object]]
        own = {"rows": self.rows, "staleness": self.staleness, "dropped": self.dropped}
        return _table(own, self.client_metrics)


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
