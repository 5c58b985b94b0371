"""Aggregation alone, of any nests of arrays."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from fedstate import aggregators
from fedstate.aggregators.average import Mean
from fedstate.backends import NUMPY, Array, backend_of, without_autograph
from fedstate.backends.tiles import Spec
from fedstate.server.feeding import Arrival, Feeder, valid_weight
from fedstate.server.fold import Inputs
from fedstate.server.layout import Layout
from fedstate.server.round import NOT_FINITE, why_skipped
from fedstate.settings import instance
from fedstate.state import leaves
from fedstate.state.validation import Template, WeightMismatchError

_MEAN = aggregators.mean()
_END = object()


@attrs.frozen(eq=False)
class Stacked:
    """All clients' values as one nest, whose leaves have a leading client axis."""

    nest: Any


@without_autograph
def aggregate(
    values: Iterable[Any] | Stacked,
    weighting: Iterable[float] | None = None,
    aggregator: aggregators.Aggregator = _MEAN,
) -> Any:
    """Combines the clients' values, as deltas, into one of their structure, dtypes and array type.

    A client with NaN or infinite values is dropped with a warning. Integers are rounded to
    nearest; bool and string leaves are the first client's.

    >>> aggregate([{"w": 1.0}, {"w": 3.0}], weighting=[3, 1])
    {'w': 1.5}

    Args:
        values: A nest for each client, read once, or `Stacked`.
        weighting: A weight for each client; by default equal ones.
        aggregator: The rule. An adaptive norm stays at its initial value.

    Raises:
        WeightMismatchError: A client's value differs from the first in structure or type.
        ValueError: A weight is invalid, too few clients are left, or the result is not finite.
    """
    instance("aggregator", aggregator, aggregators.Aggregator, "fs.aggregators.mean()")
    for name, given in (("values", values), ("weighting", weighting)):
        if isinstance(given, (Mapping, str, bytes)):
            raise TypeError(f"{name} must have one item a client, and is a {type(given).__name__}")
    if getattr(values, "ndim", 0) > 0 and hasattr(values, "dtype") and values.dtype != object:
        values = Stacked(values)
    if isinstance(values, Stacked):
        template = Template(values.nest)
        weights = [weight for _, weight in _weighted(range(_clients(template)), weighting)]
        specs = [Spec(dtype, shape[1:]) for dtype, shape in template.specs]
        layout = Layout.of(template, len(specs), specs)
        first = [
            None if index in layout.trainable else array[0, ...]
            for index, array in enumerate(template.arrays)
        ]
        everyone = Arrival(template.arrays, np.array(weights), np.arange(len(weights), dtype="i4"))
        fed = _feeder(template, layout, first, aggregator).stacked(everyone)
    else:
        clients = _weighted(values, weighting)
        head = [*itertools.islice(clients, 1)]
        if not head:
            raise ValueError("there are no values to aggregate")
        template = Template(head[0][0])
        layout, first = Layout.of(template, len(template.specs)), template.arrays
        arrivals = (
            Arrival(template.match(value, f"client {i} does not fit client 0"), weight, i)
            for i, (value, weight) in enumerate(itertools.chain(head, clients))
        )
        first = [None if i in layout.trainable else _copy(x) for i, x in enumerate(first)]
        feeder = _feeder(template, layout, first, aggregator)
        if isinstance(values, (list, tuple)):
            fed = feeder.all_at_once(list(arrivals))
        else:
            fed = feeder.one_by_one(arrivals)
    for position in fed.dropped:
        warnings.warn(f"dropped client {position}: {NOT_FINITE}", RuntimeWarning, stacklevel=2)
    if (reason := why_skipped(fed, aggregator)) or fed.outcome is None:
        raise ValueError(f"cannot aggregate: {reason}")
    first = [None if array is None else _copy(array) for array in first]
    return template.build(layout.replace(first, fed.outcome.trainable, fed.outcome.statistics))


def _feeder(
    template: Template, layout: Layout, first: list[Array], aggregator: aggregators.Aggregator
) -> Feeder:
    keys = None
    if private := aggregator.private_rule:
        if others := [i for i in range(len(first)) if i not in layout.trainable]:
            raise ValueError(
                f"{template.paths[others[0]]}: private_mean can release only floats, and here "
                f"there is no server's value to keep for {layout.specs[others[0]]}"
            )
        keys = private.draw_keys(len(first), 0)
    # Large integers stay exact as offsets from a client, but a robust rule trusts no client.
    origins = layout.split(first)[1]
    if not isinstance(aggregator, Mean):
        origins = [NUMPY.full(shape, 0, dtype) for dtype, shape in layout.split(layout.specs)[1]]
    return Feeder(layout, aggregator, None, Inputs(None, origins, aggregator.initialize(), keys))


def _weighted(values: Iterable[Any], weighting: Any) -> Iterator[tuple[Any, float]]:
    if weighting is None:
        yield from zip(values, itertools.repeat(1.0))
        return
    weights = leaves.to_numpy(weighting) if hasattr(weighting, "__array__") else weighting
    for position, (value, weight) in enumerate(
        itertools.zip_longest(values, weights, fillvalue=_END)
    ):
        if value is _END or weight is _END:
            relation = "more" if value is _END else "fewer"
            raise ValueError(f"there are {relation} weights than clients, from position {position}")
        yield value, valid_weight(position, weight)


def _clients(template: Template) -> int:
    """The length of the client axis, which all leaves must have."""
    sizes = [shape[0] if shape else None for _, shape in template.specs]
    for index, size in enumerate(sizes):
        if size is None or size != sizes[0]:
            raise WeightMismatchError(
                f"{template.paths[index]}: Stacked needs arrays with the same leading client "
                f"axis; found {template.specs[index]} where the first leaf is {template.specs[0]}"
            )
    if not sizes or not sizes[0]:
        raise ValueError("there are no values to aggregate")
    return sizes[0]


def _copy(array: Array) -> Array:
    return backend_of(array).snapshot(array)
