"""The numbers in clients' replies, which no single client can spoil."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from absl import logging
from flwr.app import Message, MetricRecord, RecordDict

from fedstate.server.feeding import valid_weight


def weight_of(reply: Message, key: str) -> float:
    """Raises for a reply that failed, or has no sound weight under `key`."""
    if reply.has_error():
        raise ValueError(f"it failed: {reply.error.reason}")
    if len(reply.content.metric_records) != 1:
        raise ValueError("its reply must have one MetricRecord")
    (numbers,) = reply.content.metric_records.values()
    if key not in numbers:
        raise ValueError(f"its metrics lack {key!r}")
    return valid_weight(reply.metadata.src_node_id, numbers[key])


def metrics_of(
    replies: Sequence[Message], key: str, combine: Callable[[list[RecordDict], str], MetricRecord]
) -> MetricRecord | None:
    """Each metric over the clients that report it in its commonest shape.

    Flower's functions need records of one form, so `combine` gets each such set of clients with the
    metrics that all of them have.
    """
    records = [next(iter(reply.content.metric_records.values())) for reply in replies]
    # A metric that no client can give, such as a rate of nothing, is no fault of any.
    known = {name for numbers in records for name in numbers if _is_finite(numbers[name])}
    by_shape: dict[str, dict[Hashable, set[int]]] = {}
    for place, (reply, numbers) in enumerate(zip(replies, records, strict=True)):
        if bad := [name for name in known.intersection(numbers) if not _is_finite(numbers[name])]:
            node = reply.metadata.src_node_id
            logging.warning("Left out the metrics of client %r: %r is not finite", node, min(bad))
            continue
        for name, value in numbers.items():
            by_shape.setdefault(name, {}).setdefault(np.shape(value), set()).add(place)
    reporters = {
        name: max(map(frozenset, sets.values()), key=len) for name, sets in by_shape.items()
    }
    results, lacking = [], []
    # From the smallest set, so that each metric ends with its value over all who report it.
    for group in sorted(dict.fromkeys(reporters.values()), key=len):
        names = [name for name, own in reporters.items() if group <= own]
        contents = [_with_only(replies[place].content, names) for place in sorted(group)]
        try:
            results.append(combine(contents, key))
        except KeyError as error:  # The user's function needs a metric that this set lacks.
            lacking.append(error)
    if lacking and not results:
        raise lacking[0]
    return MetricRecord({k: x for part in results for k, x in part.items()}) if results else None


def _with_only(content: RecordDict, names: Sequence[str]) -> RecordDict:
    ((label, numbers),) = content.metric_records.items()
    return RecordDict({**content, label: MetricRecord({name: numbers[name] for name in names})})


def _is_finite(value: object) -> bool:
    return bool(np.isfinite(np.asarray(value, float)).all())
