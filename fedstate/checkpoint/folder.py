"""A folder of checkpoints, one a round."""

from __future__ import annotations

import os
import pathlib
import re
import secrets
import shutil
import threading
import weakref
from typing import NamedTuple

from absl import logging

from fedstate.backends import Nest
from fedstate.checkpoint import disk, files, parts
from fedstate.checkpoint.container import CorruptCheckpointError
from fedstate.settings import local_path, whole

HISTORY_FOLDER = "history"
_NAME = re.compile(r"round-([0-9]{8}|[1-9][0-9]{8,})\.safetensors")
# A folder's lock belongs to the process, and lasts while any `Folder` that has written is open.
# The key has the process's id, because a forked child inherits this table but not the locks.
_LOCKS: weakref.WeakValueDictionary[tuple[int, pathlib.Path], _Claim]
_LOCKS = weakref.WeakValueDictionary()
_CLAIMING: dict[int, threading.RLock] = {}


class _Claim:
    """Keeps other processes out of a folder, and makes this one's threads save in turn."""

    def __init__(self, directory: pathlib.Path) -> None:
        import filelock

        self.saving, self._directory = threading.RLock(), directory
        self._file = filelock.FileLock(directory / ".lock", thread_local=False)

    def take(self) -> None:
        """Locks the folder, unless it is locked, and clears away what killed writers left."""
        import filelock

        if self._file.is_locked:
            return
        disk.make_directory(self._directory)
        try:
            self._file.acquire(blocking=False)
        except filelock.Timeout:
            raise RuntimeError(f"another process is writing to {self._directory}") from None
        for folder in (".", HISTORY_FOLDER, *parts.FOLDERS):
            for leftover in (self._directory / folder).glob(f".fedstate-*{disk.TEMPORARY_SUFFIX}"):
                leftover.unlink()


class Resumed(NamedTuple):
    """The newest sound checkpoint, its round, and the newest round of any, damaged or not."""

    value: Nest
    notes: Nest
    round_num: int
    newest_round: int


class Folder:
    """Holds any nests, with notes, under the promises that `Manager` documents.

    Attributes:
        pinned: A round that is never pruned.
    """

    pinned: int | None = None

    def __init__(self, directory: files.Path, keep: int | None = 3) -> None:
        self.directory = local_path("the folder of checkpoints", directory).resolve()
        self.keep = keep if keep is None else whole("keep", keep, 1)
        self._claim: _Claim | None = None
        self._ours: set[int] = set()
        self._damaged: set[int] = set()
        self._seen: list[int] | None = None
        self._parts = parts.Parts(self.directory)
        # What each round needs of the parts; None while there may be some that none needs.
        self._needs: dict[int, parts.Needs] | None = None

    def rounds(self) -> list[int]:
        """The rounds that have a file, ascending."""
        names = (path.name for path in self.directory.iterdir()) if self.directory.exists() else ()
        return sorted(int(match[1]) for match in map(_NAME.fullmatch, names) if match)

    def path(self, round_num: int) -> pathlib.Path:
        return self.directory / f"round-{whole('round_num', round_num):08d}.safetensors"

    def close(self) -> None:
        """Lets another process write to the folder."""
        self._claim = None

    def resume(self, like: Nest = None) -> Resumed | None:
        """Reads the newest sound checkpoint, and takes over the pruning of its run."""
        rounds, damaged = self.rounds(), set()
        for round_num in reversed(rounds):
            try:
                found = parts.Parts(self.directory)
                value, notes = files.read(self.path(round_num), like, found)
            except (CorruptCheckpointError, FileNotFoundError) as error:
                if round_num not in self.rounds():
                    return self.resume(like)  # A writer has pruned it meanwhile.
                if isinstance(error, FileNotFoundError):
                    raise
                logging.warning("Passing over a checkpoint: %s", error)
                damaged.add(round_num)
            else:
                self._parts, self._needs = found, None
                self._seen, self._ours, self._damaged = rounds, set(rounds) - damaged, damaged
                return Resumed(value, notes, round_num, rounds[-1])
        if rounds:
            raise CorruptCheckpointError(f"every checkpoint in {self.directory} is damaged")
        self._seen = rounds
        return None

    def save(self, round_num: int, value: Nest, notes: Nest = None) -> pathlib.Path:
        path = self.path(round_num)
        with self.claim():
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
            self._seen, known, self._needs = [*rounds, round_num], self._needs, None
            self._ours |= {round_num} - self._damaged
            if round_num in self._damaged and path.exists():
                # Copied, not moved: until its successor is there, it shows how far the run came.
                shutil.copyfile(path, self._aside(round_num))
            files.write(path, value, notes, self._parts)
            self._tidy(round_num, rounds, known)
        return path

    def finish_save(self, round_num: int) -> bool:
        """Completes an interrupted save, if it came as far as its file. Returns whether it did."""
        was_begun = (self._seen or [-1])[-1] == round_num and round_num not in self._damaged
        if not (was_begun and self.path(round_num).exists()):
            return False
        with self.claim():
            disk.sync_directory(self.directory)
            self._tidy(round_num, self.rounds(), None)
        return True

    def _tidy(self, saved: int, rounds: list[int], known: dict[int, parts.Needs] | None) -> None:
        """After a save: sets damaged files aside, and prunes. `known` is as `_needs`."""
        for damaged in self._damaged.intersection(rounds) - {saved}:
            self.path(damaged).rename(self._aside(damaged))
        self._damaged, self._ours = set(), self._ours.intersection(rounds) | {saved}
        for old in sorted(self._ours)[: -self.keep] if self.keep else ():
            if old != self.pinned:
                self.path(old).unlink(missing_ok=True)
        self._remove_unneeded_parts(known)

    def _remove_unneeded_parts(self, known: dict[int, parts.Needs] | None) -> None:
        """Every round that is there counts, whoever wrote it."""
        if not any((self.directory / folder).exists() for folder in parts.FOLDERS):
            return
        needs = {r: (known or {}).get(r) or parts.needs_of(self.path(r)) for r in self.rounds()}
        pruned = None if known is None else [known[r] for r in known.keys() - needs.keys()]
        if pruned != []:
            # Or a power cut could bring back a round without its parts.
            disk.sync_directory(self.directory)
            parts.remove_unneeded(self.directory, list(needs.values()), pruned)
        self._needs = needs

    def _aside(self, round_num: int) -> pathlib.Path:
        return self.path(round_num).with_suffix(f".damaged-{secrets.token_hex(4)}")

    def claim(self) -> threading.RLock:
        """Takes the folder for this process. Returns the lock that its threads save under."""
        process = os.getpid()
        with _CLAIMING.setdefault(process, threading.RLock()):
            key = process, self.directory
            claim = self._claim = _LOCKS[key] = _LOCKS.get(key) or _Claim(self.directory)
            claim.take()
        return claim.saving
