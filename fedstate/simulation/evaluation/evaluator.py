"""Evaluation. Clients are cut and packed into chunks of one shape, which is compiled once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

import attrs
import numpy as np

from fedstate.data.arrays import UserData
from fedstate.data.examples import Columns, Reader, is_dataset
from fedstate.data.federated import FederatedData
from fedstate.models.intake import Intake, Piece
from fedstate.simulation.cohorts.schedule import Lanes, batch_sizes, bucket
from fedstate.simulation.planning.placement import Placement
from fedstate.simulation.training.loops import ClientLoops, ClientProgram, Loop, Work
from fedstate.simulation.training.memories import Memories, own_weights
from fedstate.simulation.training.roles import Named
from fedstate.simulation.training.steps import Steps, Totals
from fedstate.state import leaves, nests
from fedstate.state.clients.keys import key_of
from fedstate.state.clients.packing import Packing
from fedstate.state.clients.table import Table

_CHUNK_BYTES = 8 << 20
_CHUNK_ROWS = 2048
_CHUNK_LANES = 256
# Of the clients' own weights in a chunk.
_OWN_WEIGHT_BYTES = 16 << 20


class _Pack(NamedTuple):
    """For each lane of a chunk its client and its number of rows, and all those rows in pieces."""

    owners: list[int]
    sizes: list[int]
    pieces: list[Piece]


def as_federated(data: UserData, trained_on: FederatedData) -> FederatedData:
    """What `Simulation.evaluate` takes, with the columns that the model was trained on."""
    owner = "the evaluation data"
    if isinstance(data, list) and data and all(map(is_dataset, data)):
        data = FederatedData.from_clients(data)
    elif not isinstance(data, FederatedData):
        columns: Columns = {}
        rows = Reader(owner, columns).examples(data)
        data = FederatedData([None], [rows.rows], rows, columns)
    return data.with_columns_of(trained_on, owner)


class Evaluator:
    def __init__(self, placement: Placement, steps: Steps, memories: Memories) -> None:
        self._placement, self._steps, self._memories = placement, steps, memories
        self._compiled: dict[Hashable, Callable[..., Totals]] = {}
        self._intake = Intake(placement.model, training=False)

    def check(self, data: FederatedData) -> None:
        """Raises as `totals` would for bad rows, if those are in memory."""
        for pack in _packed(data, _CHUNK_ROWS, _CHUNK_LANES) if data.resident is not None else ():
            with self._placement.active():
                self._intake.stage(data, pack.pieces, sum(pack.sizes)).verify()

    def totals(
        self,
        weights: Named,
        tables: Mapping[str, Table],
        data: FederatedData,
        batch_size: int,
    ) -> Totals:
        """The totals of each client that has rows, stacked. `tables` have their own weights."""
        self._placement.model.refuse_unfit_text(data.sample, data.columns)
        row_bytes = sum(array.nbytes for array in nests.leaves_of(data.sample))
        batch_size = min(batch_size, max(int(data.sizes.max()), _CHUNK_ROWS))
        capacity = max(min(_CHUNK_BYTES // row_bytes, _CHUNK_ROWS) // batch_size, 1) * batch_size
        packings = {name: table.packing for name, table in tables.items()}
        evaluate, width = self._function(data, batch_size, packings), _CHUNK_LANES
        is_eager = self._placement.model.ops.is_eager
        if own_bytes := sum(packing.nbytes for packing in packings.values()):
            # No more lanes than the clients that a chunk's rows will hold.
            usual = bucket(2 * capacity * len(data) // int(data.sizes.sum()))
            width = max(min(_OWN_WEIGHT_BYTES // own_bytes, usual, width), 1)

        def run(pack: _Pack) -> tuple[list[int], Totals]:
            # Only a compiler needs one shape for all packs.
            count, room = (len(pack.sizes), sum(pack.sizes)) if is_eager else (width, capacity)
            lanes, rows = Lanes.empty(count), np.array(pack.sizes)
            lanes.start[: len(rows)], lanes.rows[: len(rows)] = np.cumsum(rows) - rows, rows
            lanes.steps[: len(rows)] = -(-rows // batch_size)
            staged, verify = self._intake.stage(data, pack.pieces, room)
            verify()
            keys = [key_of(data.client_ids[owner]) for owner in pack.owners] if tables else []
            held = self._memories.held(tables, keys, count)
            totals = evaluate(
                weights, Work(self._placement.transferable(staged), None, lanes, held)
            )
            return pack.owners, nests.map_leaves(lambda x: leaves.to_numpy(x)[: len(rows)], totals)

        owners, parts = zip(
            *self._placement.in_order(run, _packed(data, capacity, width)), strict=True
        )
        firsts = np.unique(np.concatenate(owners), return_index=True)[1]
        totals: Totals = nests.map_leaves(
            lambda array: np.add.reduceat(array, firsts, dtype=array.dtype),
            nests.concatenated(parts),
        )
        return totals

    def _function(
        self, data: FederatedData, batch_size: int, packings: Mapping[str, Packing]
    ) -> Callable[..., Totals]:
        plan = self._placement.plan
        masks = plan.compile == "xla" and self._placement.model.can_mask(data.sample.y)
        sizes: tuple[int, ...]
        if masks or plan.compile != "xla":
            sizes = (0, batch_size)  # Any two stand for all: they share one program.
        else:
            sizes = batch_sizes(data.sizes, batch_size)
        if (key := (sizes, *packings.items())) not in self._compiled:
            plan = attrs.evolve(plan, vectorize=False, short_batches="masked" if masks else "exact")
            steps = self._steps

            def program_of(weights: Named) -> ClientProgram:
                loop = Loop(
                    lambda _: steps.no_totals(), lambda own: steps.evaluating(weights | own)
                )
                return ClientProgram(
                    lambda held, _: own_weights(steps.model.ops, weights, held, packings),
                    [loop],
                    lambda _, ends: ends[0],
                )

            loops = ClientLoops(steps.model, plan, program_of, sizes)
            self._compiled[key] = self._placement.compile(loops.run)
        return self._compiled[key]


def _packed(data: FederatedData, capacity: int, width: int) -> Iterator[_Pack]:
    """Rows that are in memory lie client after client, so a pack of them is one slice."""
    pack, first, used = _Pack([], [], []), 0, 0

    def closed() -> _Pack:
        if data.resident is not None:
            pack.pieces.append(Piece(data.resident.take(slice(first, first + used)), first))
        return pack

    for client, size in enumerate(data.sizes.tolist()):
        rows = data.load(client) if data.resident is None and size else None
        for start in range(0, size, capacity):
            count = min(capacity, size - start)
            if used + count > capacity or len(pack.owners) == width:
                yield closed()
                pack, first, used = _Pack([], [], []), first + used, 0
            pack.owners.append(client)
            pack.sizes.append(count)
            if rows is not None:
                pack.pieces.append(Piece(rows.take(slice(start, start + count)), first + used))
            used += count
    yield closed()
