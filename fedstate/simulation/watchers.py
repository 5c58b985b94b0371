"""Shows a run as it goes: a progress bar, and scalars for TensorBoard."""

from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Callable, Iterator
from typing import Any

Row = dict[str, Any]


@contextlib.contextmanager
def progress_bar(first: int, last: int, shown: bool | None) -> Iterator[Callable[[Row], None]]:
    """By default it is shown on a terminal and in a notebook."""
    from tqdm.auto import tqdm

    latest: Row = {}
    hidden = None if shown is None else not shown
    with tqdm(total=last, initial=first, unit="round", disable=hidden, dynamic_ncols=True) as bar:

        def show(row: Row) -> None:
            latest.update((k, v) for k, v in _scalars(row) if k == "loss" or k.startswith("val_"))
            bar.set_postfix(latest, refresh=False)
            bar.update()

        yield show


@contextlib.contextmanager
def tensorboard(directory: Any, first: int) -> Iterator[Callable[[Row], None]]:
    if directory is None:
        yield lambda row: None
        return
    import tensorboardX

    # Purging hides the rounds that an earlier run logged after its last checkpoint.
    with tensorboardX.SummaryWriter(
        os.path.abspath(directory),
        purge_step=first + 1,
        flush_secs=5,
        max_queue=1000,
        filename_suffix=f".{os.getpid()}.{first}",
    ) as writer:

        def log(row: Row) -> None:
            for name, value in _scalars(row):
                writer.add_scalar(name, value, row["round"])

        yield log


def _scalars(row: Row) -> Iterator[tuple[str, Any]]:
    return ((k, v) for k, v in row.items() if k != "round" and isinstance(v, numbers.Real))
