"""Turns clients that arrive from outside into contributions, on the backend where they are."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedstate.backends import NUMPY, Array, Backend, Nest, backend_of, dtypes
from fedstate.backends.cpu.host_leaves import are_numpy
from fedstate.folds.aggregator import Aggregator
from fedstate.optimizers import Optimizer
from fedstate.server.channels import Contributions, ServerInputs, Unstacked, model_channels
from fedstate.server.driver import Driver, Verdict
from fedstate.server.fold import Fold
from fedstate.server.layout import NON_TRAINABLE, Layout
from fedstate.server.report import ClientId
from fedstate.settings import real
from fedstate.state import leaves, nests

# Leaves room to add up weights in float32.
_LARGEST_WEIGHT = 1e30
# The most clients in a group. Lists are cut into powers of two, so that few sizes are compiled.
_GROUP = 32
# Streamed clients are copied and added together up to this size, since each addition has a cost.
_STREAM_GROUP_VALUES = 1 << 16


class Arrival(NamedTuple):
    """One validated client; or stacked leaves, with an array of weights and one of positions.

    Attributes:
        arrays: One for each of the model's leaves, or a function that decodes new ones.
        weight: Its number of examples.
        position: Its place in the round.
        scale: None for whole weights; else the arrays are deltas, as `DeltaReader` gives them.
    """

    arrays: Nest
    weight: Array
    position: Array
    scale: float | None = None


def valid_weight(client: ClientId, weight: object) -> float:
    if type(weight) in (int, float) and 0 <= weight <= _LARGEST_WEIGHT:  # type: ignore[operator]
        return float(weight)  # type: ignore[arg-type]
    return real(f"the weight of client {client!r}", weight, 0, _LARGEST_WEIGHT, "[]")


class Feeder(NamedTuple):
    """Runs one round of a model with this layout."""

    layout: Layout
    aggregator: Aggregator
    optimizer: Optimizer | None
    inputs: ServerInputs

    def all_at_once(self, arrivals: Sequence[Arrival]) -> Verdict:
        """For clients that stay as they are until the round ends."""
        if any(callable(one.arrays) for one in arrivals):
            return self.one_by_one(iter(arrivals))
        driver = self.opened(arrivals[0] if arrivals else None)
        ops = driver.fold.ops
        for alike in self._by_form(arrivals):
            while left := len(alike):
                size = (
                    left if not ops.has_static_shapes else min(1 << (left.bit_length() - 1), _GROUP)
                )
                driver.hold(self._unstacked(ops, alike[:size]))
                alike = alike[size:]
        return driver.close()

    def stacked(self, arrival: Arrival) -> Verdict:
        driver = self.opened(arrival)
        channels = self.layout.split(arrival.arrays).items()
        on_backend = {name: [_on(driver.fold.ops, x) for x in part] for name, part in channels}
        driver.hold(Contributions(on_backend, arrival.weight, arrival.position))
        return driver.close()

    def one_by_one(self, arrivals: Iterator[Arrival]) -> Verdict:
        """For a stream, which may reuse a client's arrays as soon as it is asked for the next."""
        first = [*itertools.islice(arrivals, 1)]
        driver = self.opened(first[0] if first else None)
        stream = itertools.chain((first.pop() for _ in range(len(first))), arrivals)
        size = _STREAM_GROUP_VALUES // sum((spec.size for spec in self.layout.specs), 1)
        if driver.fold.ops is NUMPY and (size := min(size, _GROUP)) > 1:
            copies = map(_copied, stream)
            groups = iter(lambda: [*itertools.islice(copies, size)], [])
            parts = (self._unstacked(NUMPY, x) for group in groups for x in self._by_form(group))
        else:
            parts = (self.kept(driver.fold, one) for one in stream)
        for part in parts:
            driver.add(part)
            del part  # Or it would stay in memory while the next one is made.
        return driver.close()

    def opened(self, first: Arrival | None) -> Driver:
        """On the backend of the first client."""
        is_plain = first is None or callable(first.arrays) or are_numpy(first.arrays)
        ops = NUMPY if first is None or is_plain else self._backend(first)
        fold = _fold_for(ops, self.layout, _Key(self.aggregator), _Key(self.optimizer))
        arrays, structure = nests.flatten(self.inputs)
        if are_numpy(arrays):
            return Driver(fold, self.inputs)
        return Driver(fold, structure.unflatten(_on(ops, array) for array in arrays))

    def kept(self, fold: Fold, arrival: Arrival) -> Unstacked:
        """Copies what the rules will hold, but for frozen leaves, which the server has already."""
        if callable(arrival.arrays):
            return self._unstacked(fold.ops, [_copied(arrival)])
        client = self._unstacked(fold.ops, [arrival])
        for channel in fold.channels if fold.ops is NUMPY else ():
            if channel.name in fold.held and channel.name in client.channels:
                (sent,), own = client.channels[channel.name], self.inputs.channels[channel.name]
                may_be_frozen = channel.optimizer is None and own.values and arrival.scale is None
                known = (
                    map(leaves.to_numpy, own.values or ()) if may_be_frozen else [None] * len(sent)
                )
                pairs = zip(known, sent, strict=True)
                kept = [
                    a if a is not None and np.array_equal(a, b) else np.array(b) for a, b in pairs
                ]
                client.channels[channel.name] = [kept]
        return client

    def _backend(self, arrival: Arrival) -> Backend:
        """NumPy for arrays in host memory, where it needs neither a copy nor a compiler."""
        for array in itertools.chain(*self.layout.split(arrival.arrays).values()):
            ops = backend_of(array)
            if not ops.is_traced(array) and not ops.in_host_memory(array):
                return NUMPY if self.aggregator.needs_host else ops
        return NUMPY

    def _by_form(self, arrivals: Sequence[Arrival]) -> Iterable[Sequence[Arrival]]:
        """Whole weights, deltas, and deltas without the non-trainable channel go apart."""
        forms: dict[tuple[bool, bool], list[Arrival]] = {}
        for one in arrivals:
            form = one.scale is None, one.scale is not None and self._is_partial(one)
            forms.setdefault(form, []).append(one)
        return forms.values()

    def _is_partial(self, arrival: Arrival) -> bool:
        return any(arrival.arrays[index] is None for index in self.layout.non_trainable[:1])

    def _unstacked(self, ops: Backend, arrivals: Sequence[Arrival]) -> Unstacked:
        """Of clients of one form."""
        clients, weights, positions, scales = zip(*arrivals, strict=True)
        channels = self.layout.split_each(clients)
        if self._is_partial(arrivals[0]):
            del channels[NON_TRAINABLE]
        for name, part in channels.items():
            if not are_numpy(itertools.chain.from_iterable(part)):
                channels[name] = [[_on(ops, x) for x in one] for one in part]
        return Unstacked(
            channels,
            np.array(weights, dtypes.FLOAT64),
            np.array(positions, dtypes.INT32),
            None if scales[0] is None else np.array(scales, dtypes.FLOAT64),
        )


def _copied(arrival: Arrival) -> Arrival:
    """With NumPy arrays of our own."""
    if callable(arrays := arrival.arrays):
        return Arrival(arrays(), *arrival[1:])
    return Arrival([x if x is None else np.array(_on(NUMPY, x)) for x in arrays], *arrival[1:])


class _Key:
    """A setting as the key of a cache: by its value or, if it holds an array, by its identity."""

    def __init__(self, value: Aggregator | Optimizer | None) -> None:
        self.value = value
        try:
            self._hash, self._by_value = hash(value), True
        except TypeError:
            self._hash, self._by_value = id(value), False

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        theirs = getattr(other, "value", self)
        return theirs is self.value or (self._by_value and theirs == self.value)


@functools.lru_cache(maxsize=16)
def _fold_for(ops: Backend, layout: Layout, aggregator: _Key, optimizer: _Key) -> Fold:
    """Kept, since a fold holds its compiled functions."""
    with ops.computing_on(layout.specs):
        return Fold(ops, model_channels(layout, aggregator.value, optimizer.value))  # type: ignore[arg-type]


def _on(ops: Backend, array: Array) -> Array:
    """The array as `ops` can take it: its own, or NumPy's."""
    if type(array) is np.ndarray:
        return array
    refuse_traced([array])
    owner = backend_of(array)
    return array if owner is ops else owner.to_numpy(array)


def refuse_one_module(clients: Sequence[Nest], layout: Layout, ids: Sequence[ClientId]) -> None:
    """Raises if two clients' trainable tensors all lie in the same memory."""

    def address(array: Array) -> Hashable:
        # NumPy's view of a tensor has that as its base.
        tensor = array.base if type(array) is np.ndarray else array
        return backend_of(tensor).address(tensor)

    if "torch" not in sys.modules or not (
        sized := [i for i in layout.trainable if layout.specs[i].size]
    ):
        return
    alike: dict[Hashable, list[int]] = {}
    for place, arrays in enumerate(clients):
        if not callable(arrays) and (last := address(arrays[sized[-1]])):
            for other in alike.setdefault(last, []):
                if all(address(arrays[i]) == address(clients[other][i]) for i in sized):
                    raise ValueError(
                        f"clients {ids[other]!r} and {ids[place]!r} share their tensors' memory, "
                        "as the state_dicts of one reused module do, so both have its last "
                        "weights. Copy each, with fs.ModelWeights.from_model or copy.deepcopy."
                    )
            alike[last].append(place)


def refuse_traced(arrays: Sequence[Array]) -> None:
    if any(backend_of(array).is_traced(array) for array in arrays):
        raise TypeError(
            "a round cannot run inside tf.function or jax.jit, where it could neither report "
            "dropped clients nor draw fresh noise. Call it outside: it compiles itself."
        )
