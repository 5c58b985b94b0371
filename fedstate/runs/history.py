"""The record of a run."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fedstate.server.report import Measurement
from fedstate.settings import import_extra
from fedstate.state.containers import ServerState

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


class History(list[dict[str, Measurement]]):
    """A list with a flat dict for each round; `history["loss"]` gives a column.

    A row has `round`, the training metrics, the aggregator's measurements, the number `dropped`,
    the reason it was `skipped` or None, and after an evaluation its metrics as `val_...`.
    """

    _best: ServerState | None = None

    @property
    def best(self) -> ServerState:
        """After `run(monitor=)`, the state of the best round."""
        if self._best is None:
            raise AttributeError(
                "there is no best round: it needs run(monitor=), and a finite value"
            )
        return self._best

    @best.setter
    def best(self, state: ServerState) -> None:
        self._best = state

    def __getitem__(self, key: Measurement) -> Measurement:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self.columns():
            raise KeyError(f"{key!r} is not among {self.columns()}")
        return [row.get(key) for row in self]

    def __repr__(self) -> str:
        return f"History({len(self)} rounds{f', last: {self[-1]}' if self else ''})"

    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self for name in row))

    def to_dataframe(self) -> pandas.DataFrame:
        """A pandas DataFrame with a row for each round."""
        return import_extra("pandas", "plot").DataFrame(list(self))

    def plot(self, names: str | Sequence[str] | None = None) -> Figure:
        """As `fs.plot` of this one alone."""
        return plot({"": self}, names)


def plot(
    histories: Mapping[str, History] | Sequence[History], names: str | Sequence[str] | None = None
) -> Figure:
    """Draws several runs together, as `{label: history}`, and returns the matplotlib figure.

    Each name gets a panel; by default all numbers do. A metric of training is dashed, and shares
    its panel and its colour with that of evaluation.
    """
    if isinstance(histories, History):
        return histories.plot(names)
    runs = histories if isinstance(histories, Mapping) else dict(enumerate(histories, 1))
    curves: dict[str, list[_Curve]] = {}
    for number, (label, history) in enumerate(runs.items()):
        for column in history.columns():
            rows = [row for row in history if isinstance(row.get(column), numbers.Real)]
            if column != "round" and rows and (column != "dropped" or any(history[column])):
                points = [(row["round"], row[column]) for row in rows]
                curve = _Curve(f"{label} {column}".strip(), f"C{number}", column, points)
                curves.setdefault(column.removeprefix("val_"), []).append(curve)
    usual = [name for name in curves if not name.startswith("bytes_")]
    wanted = usual if names is None else [names] if isinstance(names, str) else names
    panels = list(dict.fromkeys(name.removeprefix("val_") for name in wanted))
    if not panels or not set(panels) <= set(curves):
        raise ValueError(f"cannot plot {list(wanted)}: the history has {list(curves)}")
    figure, axes = import_extra("matplotlib.pyplot", "plot").subplots(
        1, len(panels), figsize=(4 * len(panels), 3.2), squeeze=False, layout="constrained"
    )
    for axis, panel in zip(axes[0], panels, strict=True):
        has_both = len({curve.column for curve in curves[panel]}) > 1
        for label, colour, column, points in curves[panel]:
            style = "." * (len(points) < 30) + ("--" if has_both and column == panel else "-")
            axis.plot(*zip(*points, strict=True), style, color=colour, label=label)
        axis.set(xlabel="round", title=panel)
        axis.xaxis.get_major_locator().set_params(integer=True)
        for text in axis.legend(axis.lines, [x.label for x in curves[panel]]).get_texts():
            text.set_parse_math(False)
    return figure


class _Curve(NamedTuple):
    label: str
    colour: str
    column: str
    points: list[tuple[int, float]]
