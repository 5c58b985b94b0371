"""A first estimate of what fits on a device. Where a compiler has its own, that one corrects it."""

from __future__ import annotations

from typing import NamedTuple

from fedstate.backends import Device
from fedstate.models.base import Model
from fedstate.simulation.cohorts.schedule import Schedule

MOST_CLIENTS = 512
# Of a chunk on a CPU, where larger ones save no time: of its results, and of rows read for it.
_CPU_CHUNK_BYTES, _CPU_ROW_BYTES = 64 << 20, 8 << 20
# For an accelerator that does not say how much memory it has left.
_ASSUMED_MEMORY = 4 << 30


class Job(NamedTuple):
    """What a round asks for.

    Attributes:
        schedule: The clients' rows and steps.
        cohort: How many clients train.
        needs_host: Whether it calls a NumPy function of the user's.
        holds_cohort: Whether its rule keeps every client's update until the end.
        kept_bytes: What a client keeps.
        sent_bytes: What it sends besides its weights.
    """

    schedule: Schedule
    cohort: int
    needs_host: bool = False
    holds_cohort: bool = False
    kept_bytes: int = 0
    sent_bytes: int = 0


class Memory:
    """Shares out an accelerator's free memory: at most a quarter each for the rows, a held cohort
    and the clients' states, and half of the rest for a chunk.

    Attributes:
        changing_bytes: Of the weights that a client changes.
        held_bytes: Of a cohort that the rule holds, with its one copy.
        quarter: Of the free memory; 0 on a CPU.
    """

    def __init__(self, model: Model, job: Job, device: Device) -> None:
        self._model, self._job = model, job
        sizes = [spec.nbytes for spec in model.template.specs]
        first = model.template.structure.child(0).num_leaves
        self.changing_bytes = sum(sizes[:first]) + sum(sizes[first + i] for i in model.updated)
        self.held_bytes = 2 * job.holds_cohort * job.cohort * (self.changing_bytes + job.sent_bytes)
        self.quarter = 0
        if model.ops.device_kind(device) != "cpu":
            free = (model.ops.free_memory(device) or _ASSUMED_MEMORY) - sum(sizes)
            # With two leading bits, so that what else is on the device seldom changes the plan.
            shift = max(free.bit_length() - 2, 0)
            self.quarter = max((free >> shift << shift) // 4, 1)

    def lanes(
        self,
        batch_size: int,
        rows: float,
        side_by_side: bool,
        products: bool,
        reserved: int,
        reads: bool,
    ) -> int:
        """How many clients of `rows` fit a chunk, if `reserved` bytes are taken.

        With `reads`, each chunk brings its clients' rows.
        """
        traits, job = self._model.traits, self._job
        patches = 4 * traits.convolutions.patches if products and traits.convolutions else 0
        # Activations, their gradients, and the copies between them.
        activations = 3 * side_by_side * batch_size * (traits.bytes_per_row + patches)
        results = self.changing_bytes + 2 * job.kept_bytes + job.sent_bytes
        data = reads * rows * job.schedule.row_bytes
        if self.quarter:
            # Also gradients, optimizer slots and deltas; and rows that wait for the next chunk.
            needs = 2 * results + 4 * self.changing_bytes + activations + 4 * data
            fitting = (4 * self.quarter - reserved) / 2 / needs
        else:
            fitting = min(_CPU_CHUNK_BYTES / (results + activations), _CPU_ROW_BYTES / (data or 1))
        return int(min(fitting, MOST_CLIENTS))
