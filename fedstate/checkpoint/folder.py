"""A folder of checkpoints, one a round."""

from __future__ import annotations

import pathlib
import re
import secrets
import shutil
import threading
import weakref
from typing import Any, NamedTuple

from absl import logging

from fedstate.checkpoint import files
from fedstate.checkpoint.container import CorruptCheckpointError
from fedstate.settings import whole

_NAME = re.compile(r"round-([0-9]{8}|[1-9][0-9]{8,})\.safetensors")
# A folder's lock belongs to the process, and lasts while any `Folder` that has written is open.
_LOCKS: weakref.WeakValueDictionary[pathlib.Path, Any] = weakref.WeakValueDictionary()
_SAVING = threading.RLock()


class Resumed(NamedTuple):
    """The newest sound checkpoint, its round, and the newest round of any, damaged or not."""

    value: Any
    notes: Any
    round_num: int
    newest_round: int


class Folder:
    """Holds any nests, with notes, under the promises that `Manager` documents."""

    def __init__(self, directory: files.Path, keep: int | None = 3) -> None:
        self.directory = pathlib.Path(directory).resolve()
        self.keep = keep if keep is None else whole("keep", keep, 1)
        self._lock: Any = None
        self._ours: set[int] = set()
        self._damaged: set[int] = set()
        self._seen: list[int] | None = None

    def rounds(self) -> list[int]:
        """The rounds that have a file, ascending."""
        names = (path.name for path in self.directory.iterdir()) if self.directory.exists() else ()
        return sorted(int(match[1]) for match in map(_NAME.fullmatch, names) if match)

    def path(self, round_num: int) -> pathlib.Path:
        return self.directory / f"round-{whole('round_num', round_num):08d}.safetensors"

    def close(self) -> None:
        """Lets another process write to the folder."""
        self._lock = None

    def resume(self, like: Any = None) -> Resumed | None:
        """Reads the newest sound checkpoint, and takes over the pruning of its run."""
        rounds, damaged = self.rounds(), set()
        for round_num in reversed(rounds):
            try:
                value, notes = files.read(self.path(round_num), like)
            except CorruptCheckpointError as error:
                logging.warning("Passing over a checkpoint: %s", error)
                damaged.add(round_num)
            except FileNotFoundError:
                if self.rounds() == rounds:
                    raise
                return self.resume(like)  # A writer has pruned it meanwhile.
            else:
                self._seen, self._ours, self._damaged = rounds, set(rounds) - damaged, damaged
                return Resumed(value, notes, round_num, rounds[-1])
        if rounds:
            raise CorruptCheckpointError(f"every checkpoint in {self.directory} is damaged")
        self._seen = rounds
        return None

    def save(self, round_num: int, value: Any, notes: Any = None) -> pathlib.Path:
        path = self.path(round_num)
        with _SAVING:
            self.claim()
            rounds = self.rounds()
            if self._seen is not None and not set(rounds) <= set(self._seen):
                raise RuntimeError(
                    f"another writer has saved round {rounds[-1]} in {self.directory}"
                )
            if later := [r for r in rounds if r >= round_num and r not in self._damaged]:
                raise FileExistsError(
                    f"cannot save round {round_num}: {self.directory} has round {later[-1]}. "
                    "Continue from `latest()`, or use another folder."
                )
            # Before the write, which a Ctrl-C may follow at any moment.
            self._seen = [*rounds, round_num]
            if round_num in self._damaged and path.exists():
                # Copied, not moved: until its successor is there, it shows how far the run came.
                shutil.copyfile(path, self._aside(round_num))
            files.write(path, value, notes)
            for damaged in self._damaged.intersection(rounds) - {round_num}:
                self.path(damaged).rename(self._aside(damaged))
            self._damaged, self._ours = set(), self._ours.intersection(rounds) | {round_num}
            for old in sorted(self._ours)[: -self.keep] if self.keep else ():
                self.path(old).unlink(missing_ok=True)
        return path

    def has_written(self, round_num: int) -> bool:
        """Whether a save of this round came as far as its file, even if it was then interrupted."""
        was_begun = (self._seen or [-1])[-1] == round_num and round_num not in self._damaged
        return was_begun and self.path(round_num).exists()

    def _aside(self, round_num: int) -> pathlib.Path:
        return self.path(round_num).with_suffix(f".damaged-{secrets.token_hex(4)}")

    def claim(self) -> None:
        """Takes the lock, and clears away what killed writers left."""
        import filelock

        if self._lock is not None:
            return
        files.make_directory(self.directory)
        lock = _LOCKS.get(self.directory)
        if lock is None:
            lock = filelock.FileLock(self.directory / ".lock", thread_local=False)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise RuntimeError(f"another process is writing to {self.directory}") from None
            for leftover in self.directory.glob(f".fedstate-*{files.TEMPORARY_SUFFIX}"):
                leftover.unlink()
        self._lock = _LOCKS[self.directory] = lock
