"""The metrics of Flower's `Result`, on disk beside the checkpoints, so that it spans a resume."""

from __future__ import annotations

import json
import pathlib

from flwr.app import MetricRecord
from flwr.serverapp.strategy import Result

from fedstate.checkpoint.folder import HISTORY_FOLDER


class ResultLog:
    """A line of JSON for each round and field of a `Result`, written as soon as it is known.

    Attributes:
        earlier: What it had of the first `done` rounds. Lines of later ones are cut off.
    """

    def __init__(self, directory: pathlib.Path, done: int) -> None:
        self._path, self.earlier = directory / HISTORY_FOLDER / "flower.jsonl", Result()
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("a+b") as file:
            file.seek(end := 0)
            for line in file if done else ():
                try:
                    round_num, field, metrics = json.loads(line)
                    if round_num > done or not line.endswith(b"\n"):
                        break
                    getattr(self.earlier, field)[round_num] = MetricRecord(metrics)
                except (AttributeError, TypeError, ValueError):
                    break  # A kill has torn it.
                end += len(line)
            file.truncate(end)

    def add(self, round_num: int, field: str, metrics: MetricRecord) -> None:
        with self._path.open("a", encoding="ascii") as file:
            print(json.dumps([round_num, field, dict(metrics)]), file=file)
