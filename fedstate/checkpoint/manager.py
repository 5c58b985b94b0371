"""The checkpoints of one run."""

from __future__ import annotations

import pathlib

from fedstate.checkpoint import files
from fedstate.checkpoint.folder import Folder
from fedstate.settings import instance
from fedstate.state.containers import ServerState


class Manager:
    """Keeps the newest checkpoints of a run. It is a context manager, which closes it.

    It never overwrites a round, and prunes only what it wrote or continued through `latest`.

    Args:
        directory: The folder, which the first save creates.
        keep: How many checkpoints stay; None keeps all.
    """

    def __init__(self, directory: files.Path, keep: int | None = 3) -> None:
        self._folder = Folder(directory, keep)

    def save(self, state: ServerState) -> pathlib.Path:
        """Writes the state's round, then prunes. Returns the file.

        Raises:
            FileExistsError: The folder already has this round, or a later one.
            RuntimeError: Someone else writes to the folder.
        """
        instance("state", state, ServerState, "server.initialize(weights)")
        return self._folder.save(int(state.round_num), state)

    def latest(self, like: ServerState | None = None) -> ServerState | None:
        """The newest sound checkpoint, or None if there is none. `like` is as for `load`.

        Raises:
            CorruptCheckpointError: There are checkpoints, and all are damaged.
        """
        resumed = self._folder.resume(like)
        return (
            None if resumed is None else files.as_state(self.path(resumed.round_num), resumed.value)
        )

    def rounds(self) -> list[int]:
        """The rounds that have a file, ascending."""
        return self._folder.rounds()

    def path(self, round_num: int) -> pathlib.Path:
        return self._folder.path(round_num)

    def close(self) -> None:
        """Lets another process write to the folder."""
        self._folder.close()

    def __enter__(self) -> Manager:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
