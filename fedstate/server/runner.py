"""Drives a fold from the host, through its compiled functions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fedstate.backends import Array
from fedstate.server.fold import Chunk, Fold, Inputs, Outcome, Partial


class Fed(NamedTuple):
    """The outcome, unless clients were too few; their number; the non-finite ones' positions."""

    outcome: Outcome | None
    clients: int
    dropped: list[int]


class Runner:
    def __init__(self, fold: Fold, compile_: Callable[..., Callable[..., Any]]) -> None:
        self.fold = fold
        self.add, self.finish = compile_(fold.add, (3, 4)), compile_(fold.finish, ())
        self._whole = compile_(self._add_and_finish, (2, 3))

    def held(self, inputs: Inputs, chunks: list[Chunk], stacked: bool) -> Fed:
        """For clients that stay as they are, and so are screened only if that proves needed."""

        def attempt(screen: bool) -> Fed:
            if not self.fold.ops.compiles or len(chunks) != 1:
                return self.streamed(inputs, chunks, stacked, screen)
            with self._scope():
                outcome, sound = self._whole(inputs, chunks[0], stacked, screen)
            return Fed(outcome, int(outcome.clients), self.dropped(chunks[0], sound))

        if self.fold.reveals_non_finite:
            fed = attempt(screen=False)
            if fed.outcome is None or fed.outcome.finite:
                return fed
        return attempt(screen=True)

    def streamed(
        self, inputs: Inputs, chunks: Iterable[Chunk], stacked: bool, screen: bool | None = None
    ) -> Fed:
        partial: Partial | None = None
        dropped: list[int] = []
        # The scope stays closed while the caller's generator runs.
        for chunk in chunks:
            partial, sound = self.added(inputs, partial, chunk, stacked, screen)
            dropped += () if screen is False else self.dropped(chunk, sound)
            del chunk
        clients = 0 if partial is None else int(partial.clients)
        with self._scope():
            return Fed(self.finished(inputs, partial, clients), clients, dropped)

    def added(
        self,
        inputs: Inputs,
        partial: Partial | None,
        chunk: Chunk,
        stacked: bool,
        screen: bool | None = None,
    ) -> tuple[Partial, Array]:
        """As `Fold.add`. By default, a look at the values saves a mean the screening of deltas."""
        fold, ops = self.fold, self.fold.ops
        if screen is None:
            groups = chunk[:2] if stacked else itertools.chain(*chunk[:2])
            is_seen = not ops.compiles and fold.reveals_non_finite
            screen = not (is_seen and all(map(ops.all_finite, filter(None, groups))))
        with self._scope():
            if not ops.compiles or partial is None:
                return self.add(inputs, partial, chunk, stacked, screen)
            more, sound = self.add(inputs, None, chunk, stacked, screen)
            return fold.merge(partial, more), sound

    def finished(self, inputs: Inputs, partial: Partial | None, clients: int) -> Outcome | None:
        """None if the clients are too few."""
        if clients < self.fold.aggregator.min_clients:
            return None
        return self.finish(inputs, self.fold.start(inputs) if partial is None else partial)

    def dropped(self, chunk: Any, sound: Array) -> list[int]:
        """The positions of a chunk's clients that have weight but are not `sound`."""
        return chunk.positions[(chunk.weights > 0) & ~self.fold.ops.to_numpy(sound)].tolist()

    def _scope(self) -> Any:
        return self.fold.ops.computing_on(self.fold.layout.specs)

    def _add_and_finish(
        self, inputs: Inputs, chunk: Chunk, stacked: bool, screen: bool
    ) -> tuple[Outcome, Array]:
        partial, sound = self.fold.add(inputs, None, chunk, stacked, screen)
        return self.fold.finish(inputs, partial), sound
