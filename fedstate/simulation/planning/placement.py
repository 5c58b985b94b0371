"""A model on its device: compiles functions, places arrays and runs chunks."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import attrs
import numpy as np

from fedstate.backends import Device, Nest
from fedstate.backends.cluster import Cluster
from fedstate.data import narrowing
from fedstate.data.examples import Examples
from fedstate.models.base import Model
from fedstate.simulation.cohorts.schedule import Form
from fedstate.simulation.planning.plan import Plan
from fedstate.state import leaves, nests

T = TypeVar("T")
ChunkFunction = Callable[[Form, Nest, Nest], Nest]


class _TooLargeError(MemoryError):
    """A chunk's program needs more memory than there is; `share` of its clients should fit."""

    def __init__(self, share: float) -> None:
        super().__init__("a chunk of clients does not fit the device")
        self.share = share


@attrs.frozen
class Placement:
    model: Model
    plan: Plan
    device: Device
    cluster: Cluster | None
    # Kept from round to round: a new thread is slow on its first calls.
    _pool: ThreadPoolExecutor = attrs.field(
        init=False,
        default=attrs.Factory(lambda self: ThreadPoolExecutor(self.plan.workers), takes_self=True),
    )

    def compile(self, function: Callable[..., T]) -> Callable[..., T]:
        """For a function that calls the model."""
        if self.plan.compile == "none" and not self.model.ops.is_eager:
            return function
        return self.model.ops.compile(function, xla=self.plan.compile == "xla")

    def compile_arithmetic(
        self, function: Callable[..., T], static: Sequence[int]
    ) -> Callable[..., T]:
        """Where the model cannot run under XLA, the arithmetic around it still does."""
        if self.plan.compile == "none" and not self.model.ops.is_eager:
            return function
        return self.model.ops.compile(function, static, self.plan.compile == "xla" or None)

    def compile_chunk(self, function: Callable[[Form, Nest, Nest], Nest]) -> ChunkFunction:
        """`function(form, shared, job)` for `each`, compiled for a form when that is first used."""
        compiled: dict[Form, Callable[[Nest, Nest], Nest]] = {}

        def for_form(form: Form, shared: Nest, job: Nest) -> Nest:
            if form not in compiled:
                own = functools.partial(function, form)
                if self.cluster is None:
                    new = self.compile(own)
                    self._refuse_too_large(new, form, shared, job)
                else:
                    new = self.cluster.spread(own, xla=self.plan.compile == "xla")
                compiled.setdefault(form, new)
            return compiled[form](shared, job)

        return for_form

    def each(
        self,
        compiled: ChunkFunction,
        shared: Nest,
        makers: Iterator[Callable[[], tuple[Form, Nest]]],
        then: Callable[[Nest], T],
    ) -> Iterator[T]:
        """`then` of each chunk's result, in the chunks' order, whichever process trained it."""

        def run(make: Callable[[], tuple[Form, Nest]]) -> T:
            form, job = make()
            return then(compiled(form, shared, self.transferable(job)))

        if self.cluster is None:
            yield from self.in_order(run, makers)
            return
        shared = self.cluster.replicate(shared)
        while wave := [make() for make in itertools.islice(makers, len(self.cluster.places))]:
            jobs = self.transferable(narrowing.alike([job for _, job in wave]))
            yield from map(then, compiled(wave[0][0], shared, jobs))

    def share_that_fits(self, error: Exception) -> float | None:
        """Of a chunk's clients, if the error says that they were too many. Else None."""
        if isinstance(error, _TooLargeError):
            return error.share
        # A process cannot tell the others, which wait for it, that it is going to start again.
        is_alone = self.cluster is None or len(self.cluster.places) == self.cluster.size
        return 0.5 if is_alone and self.model.ops.is_out_of_memory(error) else None

    def _refuse_too_large(self, compiled: Nest, form: Form, shared: Nest, job: Nest) -> None:
        """By the compiler's own figure, before the program has run."""
        ops = self.model.ops
        if form.lanes == 1 or self.plan.compile != "xla" or ops.device_kind(self.device) == "cpu":
            return
        if (free := ops.free_memory(self.device)) and (
            needs := ops.working_bytes(compiled, shared, job)
        ):
            # Reading and fragments take some, and a chunk's rows and results outlast its call.
            room = 0.8 * (free - self.plan.reserved)
            if needs > room:
                raise _TooLargeError(max(room / needs, 0.1))

    def agree(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The first process's arrays."""
        return self.cluster.agree(arrays) if self.cluster else list(arrays)

    @property
    def is_first_process(self) -> bool:
        return self.cluster is None or 0 in self.cluster.places

    def place(self, nest: Nest) -> Nest:
        return nests.map_leaves(lambda array: self.model.ops.place(array, self.device), nest)

    def to_numpy(self, nest: Nest) -> Nest:
        return nests.map_leaves(leaves.to_numpy, nest)

    def transferable(self, nest: T) -> T:
        """With the `Examples` in it in dtypes that will stay on the device."""
        if not self.model.ops.keeps_int32_on_host(self.device):
            return nest
        found, structure = nests.flatten(nest, lambda part: isinstance(part, Examples))
        return structure.unflatten(
            narrowing.widened(part) if isinstance(part, Examples) else part for part in found
        )

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Surrounds a thread's work on the device."""
        ops = self.model.ops
        debugging = ops.uncompiled() if self.plan.compile == "none" else contextlib.nullcontext()
        with ops.on(self.device), debugging:
            yield

    def in_order(self, function: Callable[[Nest], T], jobs: Iterable[Nest]) -> Iterator[T]:
        """Runs jobs on the plan's workers, with only a few results waiting at any time."""

        def run(job: Nest) -> T:
            sharing = self.model.ops.one_core_each() if workers > 1 else contextlib.nullcontext()
            with self.active(), sharing:
                return function(job)

        workers = self.plan.workers or 1
        if workers == 1:
            yield from (run(job) for job in jobs)
            return
        waiting: collections.deque[Future[T]] = collections.deque()
        try:
            for job in jobs:
                waiting.append(self._pool.submit(run, job))
                if len(waiting) > workers + 1:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            wait([future for future in waiting if not future.cancel()])
