"""A round's row of the history, and its form as a line of JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from fedstate.data.federated import FederatedData
from fedstate.server.report import Measurement, Report, with_free_names

Row: TypeAlias = dict[str, Measurement]

_OWN_COLUMNS = ("round", "dropped", "skipped", "bytes_up", "bytes_down")
_CLIENT = "client at"
_JSON_TYPES = (type(None), bool, int, float, str)


class Entry(NamedTuple):
    """A row, and the part of it that may be written to a file or shown unasked."""

    row: Row
    public: Row

    def adding(self, columns: Row, is_public: bool) -> Entry:
        return Entry(self.row | columns, self.public | (columns if is_public else {}))


def entry_of(
    report: Report,
    is_private: bool,
    evaluation_is_public: bool = False,
    epsilon: float | None = None,
) -> Entry:
    """The exact numbers of a private round are not public."""
    spent = {} if epsilon is None else {"epsilon": epsilon}

    def is_ours(name: str) -> bool:
        return name in _OWN_COLUMNS or name in spent or name.startswith("val_")

    metrics = with_free_names(report.metrics, is_ours, "train_")
    measurements = with_free_names(
        report.measurements, lambda name: is_ours(name) or name == "loss" or name in metrics
    )
    traffic = {"bytes_up": report.bytes_up, "bytes_down": report.bytes_down}
    first: Row = {"round": report.round_num}
    return (
        Entry(first, first)
        .adding(metrics, not is_private)
        .adding(evaluation_columns(report.evaluation), evaluation_is_public)
        .adding(measurements | spent, True)
        .adding({} if report.bytes_up is None else traffic, not is_private)
        .adding({"dropped": len(report.dropped)}, not is_private)
        .adding({"skipped": report.skipped}, True)
    )


def evaluation_columns(evaluation: Mapping[str, Measurement]) -> Row:
    return {f"val_{name}": value for name, value in evaluation.items()}


def encoded(row: Row, data: FederatedData | None) -> bytes:
    """An id that JSON would change, such as a tuple or bytes, is stored as the client's index."""

    def item(value: object) -> Measurement:
        if type(value) in (*_JSON_TYPES, list) or data is None or value not in data:
            return value
        return {_CLIENT: int(data.indices_of([value])[0])}

    plain = {name: [*map(item, x)] if type(x) is list else x for name, x in row.items()}
    return json.dumps(plain, default=repr).encode()


def decoded(line: bytes, data: FederatedData | None) -> Row:
    def hook(node: dict[str, Measurement]) -> Measurement:
        return data.client_ids[node[_CLIENT]] if data and list(node) == [_CLIENT] else node

    row: Row = json.loads(line, object_hook=hook)
    return row
