"""Takes a chunk's clients through their batches, one after another or side by side."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np

from fedstate.backends import Array, Nest, dtypes
from fedstate.backends.compiled import Repeater
from fedstate.data.examples import Examples
from fedstate.data.narrowing import take_rows
from fedstate.models.base import Batch, Model
from fedstate.simulation.cohorts.schedule import Form, Lanes, Schedule
from fedstate.simulation.planning.placement import Placement
from fedstate.simulation.planning.plan import Plan
from fedstate.state import nests

# From what a loop carries, a batch and its number of real rows to what it carries next.
StepFunction: TypeAlias = Callable[[Nest, Batch, Array], Nest]

# A layer may draw this often in a step before it meets the seeds of the next.
_DRAWS_PER_STEP = 1021


class Work(NamedTuple):
    """A chunk's examples, the order in which they are visited, its clients and what they hold."""

    examples: Examples
    order: Array
    lanes: Lanes
    held: Nest


class Loop(NamedTuple):
    """One loop of a client over batches. Both functions take the client's own values.

    Attributes:
        start: Gives what the loop carries at first.
        stepper: Gives the function of a step.
        is_sweep: Whether it takes each row once, as they lie, instead of the client's epochs.
    """

    start: Callable[[Nest], Nest]
    stepper: Callable[[Nest], StepFunction]
    is_sweep: bool = False


class ClientProgram(NamedTuple):
    """All that one client does, as pure functions.

    Attributes:
        open: Gives its own values, from what it holds and its lane.
        loops: Run one after another.
        close: Gives its result, from its own values and what each loop carried last.
    """

    open: Callable[[Nest, Lanes], Nest]
    loops: Sequence[Loop]
    close: Callable[[Nest, list[Nest]], Nest]


@attrs.frozen
class ClientLoops:
    """Runs a chunk's clients as `plan` says, in batches that have one of `batch_sizes`. Keep it,
    since it keeps the steps that a backend has traced.

    Attributes:
        program_of: Gives the clients' program, from a nest with every array that it reads.
        longest: If not None, a loop side by side takes the steps of this form's largest client. So
            its length is known to the compiler, and the host does not wait for each turn.
        is_level: Whether every client takes as many steps as the next.
    """

    model: Model
    plan: Plan
    program_of: Callable[[Nest], ClientProgram]
    batch_sizes: tuple[int, ...]
    longest: Form | None = None
    is_level: bool = False
    _repeaters: dict[int, Repeater] = attrs.field(factory=dict, init=False)

    @classmethod
    def by_form(
        cls, placement: Placement, schedule: Schedule, program_of: Callable[[Nest], ClientProgram]
    ) -> Callable[[Form], ClientLoops]:
        """It gives the same one for a form each time."""
        model, made = placement.model, dict[Form, ClientLoops]()
        on_cpu = model.ops.device_kind(placement.device) == "cpu"

        def loops(form: Form) -> ClientLoops:
            sizes = (*(x for x in schedule.batch_sizes if x < form.batch_size), form.batch_size)
            longest, is_level = None if on_cpu else form, schedule.has_equal_steps
            new = cls(model, placement.plan, program_of, sizes, longest, is_level)
            return made.setdefault(form, new)

        return loops

    def run(self, given: Nest, work: Work) -> Nest:
        """Every client's result, stacked."""
        if self.plan.vectorize:
            return self._side_by_side(given, work)
        return self._one_by_one(self.program_of(given), work)

    def _one_by_one(self, program: ClientProgram, work: Work) -> Nest:
        ops, rows = self.model.ops, (work.held, work.lanes)

        def through(loop: Loop, own: Nest, lane: Lanes) -> Nest:
            step, (order, lane) = loop.stepper(own), self._visits(loop, work.order, lane)

            def body(last: tuple[Array, Nest]) -> tuple[Array, Nest]:
                index, carry = last
                return index + 1, self._on_batch(step, carry, work.examples, order, lane, index)

            first = ops.cast(0, dtypes.INT32), loop.start(own)
            return ops.while_loop(lambda last: last[0] < lane.steps, body, first)[1]

        def client(row: tuple[Nest, Lanes]) -> Nest:
            own = program.open(*row)
            return program.close(own, [through(loop, own, row[1]) for loop in program.loops])

        def without_steps() -> Nest:
            own = program.open(*nests.map_leaves(lambda x: x[0], rows))
            return program.close(own, [loop.start(own) for loop in program.loops])

        if work.lanes.steps.shape[0] == 1:
            # A loop would fill its stack of results with zeros, and then copy this one in.
            result = client(nests.map_leaves(lambda x: x[0], rows))
            return nests.map_leaves(lambda x: ops.expand_dims(x, 0), result)
        return ops.map(client, rows, without_steps)

    def _side_by_side(self, given: Nest, work: Work) -> Nest:
        ops, program, ends = self.model.ops, self.program_of(given), []
        owns = ops.vectorize(lambda row: program.open(*row), (work.held, work.lanes))
        for place, loop in enumerate(program.loops):
            order, lanes = self._visits(loop, work.order, work.lanes)
            if (form := self.longest) is None:
                steps = ops.max(lanes.steps)
            else:
                steps = -(-form.rows // form.batch_size) if loop.is_sweep else form.steps
            new = ops.repeater(functools.partial(self._turn, place))
            fixed = given, owns, Work(work.examples, order, lanes, ())
            repeat = self._repeaters.setdefault(place, new)
            ends.append(repeat(steps, ops.vectorize(loop.start, owns), fixed))
        return ops.vectorize(lambda row: program.close(*row), (owns, ends))

    def _turn(self, place: int, index: Array, old: Nest, fixed: tuple[Nest, Nest, Work]) -> Nest:
        """Every lane's step number `index` in the loop at `place`."""
        ops, (given, owns, (examples, order, lanes, _)) = self.model.ops, fixed
        loop = self.program_of(given).loops[place]

        def lane_step(row: tuple[Nest, Nest, Lanes]) -> Nest:
            own, carry, lane = row
            # A lane that has ended repeats its first step, and the result is thrown away.
            number = ops.where(index < lane.steps, index, index * 0)
            return self._on_batch(loop.stepper(own), carry, examples, order, lane, number)

        new, running = ops.vectorize(lane_step, (owns, old, lanes)), index < lanes.steps
        if self.is_level and not loop.is_sweep:
            return new
        return nests.map_leaves(lambda a, b: ops.where(ops.along_rows(running, a), a, b), new, old)

    def _visits(self, loop: Loop, order: Array, lanes: Lanes) -> tuple[Array, Lanes]:
        """The order of rows, or None for that in which they lie, and the lanes within it."""
        if not loop.is_sweep:
            return order, lanes
        ops, full = self.model.ops, self.batch_sizes[-1]
        steps = ops.where(lanes.steps > 0, (lanes.rows + (full - 1)) // full, lanes.steps)
        return None, lanes._replace(start=lanes.first_row, steps=steps)

    def _on_batch(
        self,
        step: StepFunction,
        carry: Nest,
        examples: Examples,
        order: Array,
        lane: Lanes,
        index: Array,
    ) -> Nest:
        """Takes the lane's step number `index`."""
        ops, sizes, full = self.model.ops, self.batch_sizes, self.batch_sizes[-1]
        per_epoch = (lane.rows + (full - 1)) // full
        done = index % per_epoch * full
        first = lane.start + index // per_epoch * lane.rows + done
        rows = ops.minimum(lane.rows - done, full)
        seed = lane.seed + index * ops.cast([0, _DRAWS_PER_STEP], dtypes.INT32)

        def run(offsets: Array, present: Array = None, exact: tuple[int, ...] = ()) -> Nest:
            chosen = first + offsets if order is None else ops.take(order, first + offsets, axis=0)
            return step(carry, Batch(take_rows(ops, examples, chosen), present, seed, exact), rows)

        def offsets(size: int) -> Array:
            return ops.cast(np.arange(size), dtypes.INT32)

        if len(sizes) == 1:
            return run(offsets(full))
        if self.plan.short_batches == "masked":
            # Padding repeats real rows, so it is finite if they are.
            return run(offsets(full) % rows, offsets(full) < rows)
        if self.plan.compile != "xla":
            return run(offsets(full)[:rows])
        if self.model.traits.mixes_rows and not self.model.traits.layers_mix_rows:
            # Only the loss is then compiled once for each size, and not the whole model.
            return run(offsets(full) % rows, offsets(full) < rows, sizes)
        return ops.by_size(rows, sizes, lambda size: run(offsets(size)))
