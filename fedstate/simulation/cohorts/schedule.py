"""Which rows each step takes. It is NumPy on the host, so all plans agree."""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from fedstate.backends import Array, dtypes
from fedstate.data.federated import FederatedData
from fedstate.simulation.client import Client
from fedstate.state import nests

_COHORT_STREAM, _CLIENT_STREAM = range(2)
# Rows, and so steps, are counted in int32.
_MOST_VISITS = 2**31 - 1


class RoundSeed(NamedTuple):
    """A round of a run, from which all its choices follow. A private round's `secret` takes the
    place of the seed.
    """

    seed: int
    round_num: int
    secret: np.ndarray | None = None

    def cohort_generator(self) -> np.random.Generator:
        public = [self.seed, _COHORT_STREAM, self.round_num]
        return np.random.default_rng(public if self.secret is None else self.secret)

    def client_generator(self, index: int, client_id: Hashable) -> np.random.Generator:
        """For a client's order of rows and its dropout."""
        if self.secret is None:
            return np.random.default_rng([self.seed, _CLIENT_STREAM, self.round_num, index])
        # By id, since an index tells which other clients there are.
        name = xxhash.xxh3_64_intdigest(ascii(client_id).encode())
        return np.random.default_rng([*self.secret.tolist(), _CLIENT_STREAM, name])


class Lanes(NamedTuple):
    """For each client of a chunk, as int32. A lane without a client has no steps.

    Attributes:
        start: Where its epochs begin in the chunk's `order` of rows.
        rows: The rows of one epoch.
        steps: The steps of all epochs.
        seed: Two words for dropout.
        first_row: Where its rows begin in the chunk's examples.
    """

    start: Array
    rows: Array
    steps: Array
    seed: Array
    first_row: Array

    @classmethod
    def empty(cls, count: int) -> Lanes:
        start, steps, first_row = np.zeros((3, count), np.int32)
        return cls(
            start, np.ones(count, np.int32), steps, np.zeros((count, 2), np.int32), first_row
        )


class Form(NamedTuple):
    """A shape of chunk: its number of clients, and the most rows, batch size and steps of one."""

    lanes: int
    rows: int
    batch_size: int
    steps: int


def batch_sizes(sizes: np.ndarray, batch_size: int) -> tuple[int, ...]:
    """Every size that a batch of these clients can have, ascending."""
    found = np.union1d(np.minimum(sizes, batch_size), sizes % batch_size)
    return tuple(found[found > 0].tolist())


class Schedule:
    """A function of the `RoundSeed` and the client, and of nothing else."""

    def __init__(self, data: FederatedData, client: Client) -> None:
        self._data, self._client = data, client
        self.sizes, self.is_in_memory = data.sizes, data.resident is not None
        self.row_bytes = sum(array.nbytes for array in nests.leaves_of(data.sample))
        largest = int(data.sizes.max())
        self.batch_size = min(client.batch_size or largest, largest)
        self.batch_sizes = batch_sizes(data.sizes, self.batch_size)
        self.has_text = any(dtypes.is_text(x.dtype) for x in nests.leaves_of(data.sample))
        per_epoch = -(-data.sizes // self.batch_size)
        # Cut first, so that nothing overflows if one of them stands for "no limit".
        epochs, most = (min(n or 2**31, 2**31) for n in (client.epochs, client.max_steps))
        self.steps = np.minimum(np.minimum(per_epoch, 2**31) * epochs, most)
        epochs, rest = np.divmod(self.steps, np.maximum(per_epoch, 1))
        self._visits = epochs * data.sizes + rest * self.batch_size
        if self._visits.max() > _MOST_VISITS:
            raise ValueError(
                f"with epochs={client.epochs}, client {data.client_ids[self._visits.argmax()]!r} "
                f"would visit more than {_MOST_VISITS:,} rows a round; lower it, or set max_steps"
            )
        self.mean_steps = float(self.steps[data.sizes > 0].mean())
        self.has_equal_steps = self.mean_steps == self.steps.max()

    def chunks(
        self, cohort: np.ndarray, forms: Sequence[Form], workers: int, lockstep: bool
    ) -> list[tuple[Form, np.ndarray]]:
        """Each chunk's form and places in `cohort`, the largest clients first.

        Clients that train in lockstep wait for their longest, so like goes with like, and smaller
        ones fill the lanes that are left. Otherwise a form's chunks get equal numbers of steps.
        """
        order = np.argsort(-self.sizes[cohort], kind="stable")
        kinds = np.searchsorted([form.rows for form in forms], self.sizes[cohort][order])
        chunks: list[tuple[Form, np.ndarray]] = []
        done = 0
        while done < len(order):
            form, count = forms[kinds[done]], int(np.count_nonzero(kinds[done:] == kinds[done]))
            if lockstep:
                starts = range(done, done + count, form.lanes)
                chunks += [(form, order[start : start + form.lanes]) for start in starts]
                done += len(starts) * form.lanes
            else:
                places = order[done : done + count]
                parts = _balanced(self.steps[cohort[places]], form.lanes, workers)
                chunks += [(form, places[part]) for part in parts]
                done += count
        return chunks

    def lanes(
        self,
        round_seed: RoundSeed,
        clients: np.ndarray,
        first_rows: np.ndarray,
        size: int,
        capacity: int,
    ) -> tuple[np.ndarray, Lanes]:
        """The order of rows and the lanes of a chunk whose clients begin at `first_rows`."""
        lanes, sizes, visits = Lanes.empty(size), self.sizes[clients], self._visits[clients]
        order = np.zeros(capacity, np.int32)
        lanes.start[: len(clients)] = np.cumsum(visits) - visits
        lanes.rows[: len(clients)] = sizes
        lanes.steps[: len(clients)] = self.steps[clients]
        lanes.first_row[: len(clients)] = first_rows
        words, ids, end = [], self._data.client_ids, 0
        each = (x.tolist() for x in (clients, sizes, visits, first_rows))
        for client, rows, total, first in zip(*each, strict=True):
            rng = round_seed.client_generator(client, ids[client])
            words.append(rng.bit_generator.random_raw())
            for done in range(0, total, rows):
                end += (count := min(rows, total - done))
                epoch = rng.choice(rows, count, False) if self._client.shuffle else np.arange(count)
                order[end - count : end] = first + epoch
        # Each half of a word gives a number below 2**30.
        lanes.seed[: len(clients)] = np.array(words, "<u8").view("<u4").reshape(-1, 2) >> 2
        return order, lanes

    def capacity(self, form: Form, clients: np.ndarray | None) -> int:
        """A length for `order`: one for all chunks of a form, or one of a few for these clients."""
        ascending, sums = self._visit_sums
        end = int(np.searchsorted(ascending, form.rows, "right"))
        most = int(sums[end] - sums[max(end - form.lanes, 0)])
        if most > _MOST_VISITS:
            raise ValueError("a chunk may visit at most 2**31 rows; set Plan(chunk_size=) lower")
        return most if clients is None else min(most, bucket(int(self._visits[clients].sum())))

    @functools.cached_property
    def _visit_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """The clients' sizes, ascending, and running sums of the most visits up to each."""
        order = np.argsort(self.sizes)
        return self.sizes[order], np.append(0, np.maximum.accumulate(self._visits[order]).cumsum())


def _balanced(steps: np.ndarray, size: int, workers: int) -> list[list[int]]:
    """Indexes into descending `steps`, at most `size` a chunk."""
    count = min(workers * math.ceil(len(steps) / size / workers), len(steps))
    chunks: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for place, length in enumerate(steps.tolist()):
        load, index = heapq.heappop(loads)
        chunks[index].append(place)
        if len(chunks[index]) < size:
            heapq.heappush(loads, (load + length, index))
    return chunks


def bucket(count: int) -> int:
    """The next power of two, so that few shapes are compiled."""
    return 1 << max(count - 1, 0).bit_length()
