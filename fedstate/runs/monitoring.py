"""Which round of a run is the best, and when to stop waiting for a better one."""

from __future__ import annotations

import math
import numbers
import re
from typing import Literal

import attrs

from fedstate.runs.rows import Row
from fedstate.settings import checked, instance, whole

_DIRECTIONS = {
    "min": re.compile(r"loss|error|entropy|hinge|divergence|perplexity|(\b|_)(r?mse|mae|mape)\b"),
    "max": re.compile(r"(\b|_)(acc|accuracy|auc|precision|recall|f1|fbeta|iou|r2)(\b|_)"),
}


@attrs.frozen
class Monitor:
    """The arguments of `Simulation.run` that have these names."""

    name: str
    mode: Literal["min", "max"] = attrs.field(validator=attrs.validators.in_(("min", "max")))
    patience: int | None = checked(whole, 1, optional=True)

    @classmethod
    def of(cls, name: str | None, mode: str | None, patience: int | None) -> Monitor | None:
        if name is None and mode is None and patience is None:
            return None
        name = "val_loss" if name is None else instance("monitor", name, str, '"val_loss"')
        modes = [mode] if mode else [k for k, x in _DIRECTIONS.items() if x.search(name.lower())]
        if len(modes) != 1:
            raise ValueError(f"say whether {name!r} should fall or rise, with mode='min' or 'max'")
        return cls(name, modes[0], patience)  # type: ignore[arg-type]

    def cost(self, row: Row) -> float:
        """Lower is better. It is infinite for a round that has no such number."""
        value = row.get(self.name)
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            return math.inf
        return float(value) if self.mode == "min" else -float(value)

    def refuse_unknown(self, row: Row) -> None:
        is_due = "val_loss" in row if self.name.startswith("val_") else not row["skipped"]
        if is_due and not isinstance(row.get(self.name), numbers.Real):
            known = [name for name, value in row.items() if isinstance(value, float)]
            raise ValueError(f"monitor is {self.name!r}, but the history's numbers are {known}")

    def is_exhausted(self, row: Row, best_round: int) -> bool:
        """Whether to stop after this row's round."""
        waited = row["round"] - best_round
        return self.name in row and self.patience is not None and waited >= self.patience
