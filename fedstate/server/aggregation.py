"""Aggregation alone, of any nests of arrays."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from fedstate import aggregators
from fedstate.backends import NUMPY, Array, Nest, backend_of, without_autograph
from fedstate.backends.tiles import Spec
from fedstate.server.channels import ChannelState, ServerInputs, first_rule_state
from fedstate.server.driver import NOT_FINITE, Verdict
from fedstate.server.feeding import Arrival, Feeder, refuse_one_module, valid_weight
from fedstate.server.layout import NON_TRAINABLE, TRAINABLE, Layout
from fedstate.settings import instance
from fedstate.state import leaves
from fedstate.state.validation import Template, WeightMismatchError

_MEAN = aggregators.mean()
_END = object()


@attrs.frozen(eq=False)
class Stacked:
    """All clients' values as one nest, whose leaves have a leading client axis."""

    nest: Nest


@without_autograph
def aggregate(
    values: Iterable[Nest] | Stacked,
    weighting: Iterable[float] | None = None,
    aggregator: aggregators.Aggregator = _MEAN,
) -> Nest:
    """Combines the clients' values, as deltas, into one of their structure, dtypes and array type.

    A client with NaN or infinite values is dropped with a warning. Integers are rounded to
    nearest; bool and string leaves are the first client's.

    >>> aggregate([{"w": 1.0}, {"w": 3.0}], weighting=[3, 1])
    {'w': 1.5}

    Args:
        values: A nest for each client, read once, or `Stacked`.
        weighting: A weight for each client; by default equal ones.
        aggregator: The rule. One that has a state starts afresh in each call.

    Raises:
        WeightMismatchError: A client's value differs from the first in structure or type.
        ValueError: A weight is invalid, too few clients are left, or the result is not finite.
    """
    instance("aggregator", aggregator, aggregators.Aggregator, "fs.aggregators.mean()")
    for name, given in (("values", values), ("weighting", weighting)):
        if type(given) is not list and isinstance(given, (Mapping, str, bytes)):
            raise TypeError(f"{name} must have one item a client, and is a {type(given).__name__}")
    if getattr(values, "ndim", 0) > 0 and hasattr(values, "dtype") and values.dtype != object:
        values = Stacked(values)
    if isinstance(values, Stacked):
        template = Template(values.nest)
        weights = _weights(_clients(template), weighting)
        first = [Spec(dtype, shape[1:]) for dtype, shape in template.specs]
        call = _Call(template, Layout.of(template, len(first), first), aggregator, stacked=True)
        positions = np.arange(len(weights), dtype=np.int32)
        return call.result(
            call.feeder.stacked(Arrival(template.arrays, np.array(weights), positions))
        )
    if not isinstance(values, (list, tuple)):
        clients = _weighted(values, weighting)
        head = [*itertools.islice(clients, 1)]
        template = _first([value for value, _ in head])
        call = _Call(template, Layout.of(template, len(template.specs)), aggregator)
        pairs = enumerate(itertools.chain(head, clients))
        arrivals = (
            Arrival(_matched(template, i, value), weight, i) for i, (value, weight) in pairs
        )
        return call.result(call.feeder.one_by_one(arrivals))
    template, weights = _first(values), _weights(len(values), weighting)
    call = _Call(template, Layout.of(template, len(template.specs)), aggregator)
    arrays = [_matched(template, *pair) for pair in enumerate(values)]
    refuse_one_module(arrays, call.feeder.layout, range(len(arrays)))
    return call.result(call.feeder.all_at_once([*map(Arrival, arrays, weights, itertools.count())]))


class _Call:
    """A round without a server: the first client stands in for it where a leaf needs one."""

    def __init__(
        self,
        template: Template,
        layout: Layout,
        rule: aggregators.Aggregator,
        stacked: bool = False,
    ) -> None:
        self._template, self._layout = template, layout
        others = sorted(set(range(len(layout.specs))).difference(layout.trainable, template.ties))
        keys = None
        if private := rule.private_rule:
            if others:
                raise ValueError(
                    f"{template.paths[others[0]]}: private_mean can release only floats, and here "
                    f"there is no server's value to keep for {layout.specs[others[0]]}"
                )
            keys = private.draw_keys(len(layout.specs), 0)
        self._first: list[Array] = [None] * len(layout.specs)
        for index in others:
            array = template.arrays[index][0, ...] if stacked else template.arrays[index]
            self._first[index] = backend_of(array).snapshot(array)
        channels = {TRAINABLE: ChannelState(None, first_rule_state(rule, layout))}
        if layout.non_trainable:
            # Large integers stay exact as offsets from a client, but a robust rule trusts none.
            zeros = NUMPY.zeros(tuple(layout.split(layout.specs)[NON_TRAINABLE]))
            is_mean = rule.for_non_trainable == "same"
            origins = layout.split(self._first)[NON_TRAINABLE] if is_mean else zeros
            channels[NON_TRAINABLE] = ChannelState(origins)
        self.feeder = Feeder(layout, rule, None, ServerInputs(channels, keys))

    def result(self, verdict: Verdict) -> Nest:
        for position in verdict.dropped:
            warnings.warn(f"dropped client {position}: {NOT_FINITE}", RuntimeWarning, stacklevel=3)
        if verdict.outcome is None:
            raise ValueError(f"cannot aggregate: {verdict.skipped}")
        values = {name: state.values or [] for name, state in verdict.outcome.channels.items()}
        return self._template.build(self._layout.replace(self._first, values))


def _first(values: Sequence[Nest]) -> Template:
    if not values:
        raise ValueError("there are no values to aggregate")
    return Template(values[0])


def _matched(template: Template, position: int, value: Nest) -> list[Array]:
    return template.match_plain(value) or template.match(
        value, f"client {position} does not fit client 0"
    )


def _weights(clients: int, weighting: Nest) -> list[float]:
    if weighting is None:
        return [1.0] * clients
    if type(weighting) is list and len(weighting) == clients:
        return list(map(valid_weight, range(clients), weighting))
    return [weight for _, weight in _weighted(range(clients), weighting)]


def _weighted(values: Iterable[Nest], weighting: Nest) -> Iterator[tuple[Nest, float]]:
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
