"""The one way from users' rows to the device, on which they are checked against the model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedstate.backends import dtypes
from fedstate.data import narrowing
from fedstate.data.examples import Examples, Locate, Place, name_of
from fedstate.data.federated import FederatedData
from fedstate.models.base import Batch, Model
from fedstate.state import nests

# Rows that the model is shown in one uncompiled call.
_PROBE_ROWS = 64
# Wider rows count as one column, so that few of them need to be shown to the model.
_MOST_COLUMNS = 1024


class Piece(NamedTuple):
    """Some rows, and the position of the first among all rows of their `FederatedData`."""

    examples: Examples
    position: int


class Staged(NamedTuple):
    """Rows for the device. Call `verify` before their use, in a thread that may use the model."""

    examples: Examples
    verify: Callable[[], None]


class Intake:
    """Labels are checked against the loss. Only the model knows whether it takes NaN, and which
    values reach an `Embedding`, so it is shown the few rows that could be wrong.

    Args:
        model: The model and its loss.
        training: Whether rows need a finite gradient, and not only a finite loss.
    """

    def __init__(self, model: Model, training: bool) -> None:
        self._model, self._training = model, training
        # What the model has been shown to take, by array and column.
        self._takes_non_finite: set[tuple[Place, int, str]] = set()
        self._takes_range: dict[tuple[Place, int], tuple[np.ndarray, np.ndarray]] = {}

    def stage(self, data: FederatedData, pieces: Sequence[Piece], capacity: int) -> Staged:
        """The pieces' rows, one after another, at the start of arrays of `capacity` rows."""
        ends = np.cumsum([piece.examples.rows for piece in pieces])

        def locate(row: int) -> str:
            index = int(np.searchsorted(ends, row, "right"))
            row_in_piece = row - (ends[index] - pieces[index].examples.rows)
            words = data.locate(pieces[index].position + row_in_piece)
            return words if self._training else f"{words} of the evaluation data"

        model, parts = self._model, [piece.examples for piece in pieces]
        staged = narrowing.joined(
            model.ops, model.float_dtype, parts, data.sample, capacity, locate
        )
        rows = _Rows(staged.take(slice(ends[-1])), locate, data)
        self._check_labels(rows)
        probes = list(self._token_probes(rows))
        # Without labels there is no loss to spoil, and a prediction of NaN shows itself.
        probes += self._non_finite_probes(rows) if nests.leaves_of(staged.y) else ()

        def verify() -> None:
            for probe in probes:
                probe()

        return Staged(staged, verify)

    def _check_labels(self, rows: _Rows) -> None:
        labels = [(place, array) for place, array in rows.arrays.items() if place[0] == 1]
        for (place, array), rule in zip(labels, self._model.label_rules, strict=False):
            if rule is not None and (wrong := rule.first_wrong(array)) is not None:
                raise ValueError(
                    f"in {rows.locate(wrong[0])}, {name_of(place)} has the label {array[wrong]}, "
                    f"but {rule.demand}"
                )

    def _token_probes(self, rows: _Rows) -> Iterator[Callable[[], None]]:
        """Tries the rows that hold a column's largest or smallest value so far."""
        if not self._model.traits.has_embeddings:
            return
        suspects, ranges = [np.zeros(0, np.intp)], {}
        for place, array in rows.arrays.items():
            if place[0] or dtypes.is_text(array.dtype) or not array.size:
                continue
            lows = highs = array.reshape(len(array), -1)
            if lows.shape[1] > _MOST_COLUMNS:
                lows, highs = np.fmin.reduce(lows, 1)[:, None], np.fmax.reduce(highs, 1)[:, None]
            low, high, key = np.fmin.reduce(lows), np.fmax.reduce(highs), (place, lows.shape[1])
            known_low, known_high = self._takes_range.get(key, (np.inf, -np.inf))
            for values, extreme, is_new in (
                (lows, low, low < known_low),
                (highs, high, high > known_high),
            ):
                if is_new.any():
                    suspects.append(((values == extreme) & is_new).argmax(0)[is_new])
            ranges[key] = np.fmin(low, known_low), np.fmax(high, known_high)

        def probe(numbers: np.ndarray) -> None:
            self._refuse_bad_tokens(rows, numbers)
            self._takes_range.update(ranges)

        if (numbers := np.unique(np.concatenate(suspects))).size:
            yield functools.partial(probe, numbers)

    def _refuse_bad_tokens(self, rows: _Rows, numbers: np.ndarray) -> None:
        def problem(examples: Examples) -> str | None:
            return self._model.bad_token(examples.x)

        if (row := rows.first_failing(numbers, problem)) is not None:
            raise ValueError(f"in {rows.locate(row)}, x has {problem(rows.examples.take([row]))}")

    def _non_finite_probes(self, rows: _Rows) -> Iterator[Callable[[], None]]:
        """Tries, for each column, the first row with NaN there, and the first with an infinity."""
        first_rows: dict[tuple[Place, int, str], int] = {}
        for place, array in rows.arrays.items():
            if not dtypes.is_float(array.dtype) or _is_finite(array):
                continue
            for kind, test in (("NaN", np.isnan), ("infinite", np.isinf)):
                found = _by_column(test(array))
                for column in np.flatnonzero(found.any(0)).tolist():
                    if (place, column, kind) not in self._takes_non_finite:
                        first_rows[place, column, kind] = int(found[:, column].argmax())

        def probe() -> None:
            numbers = np.unique([*first_rows.values()])
            if (row := rows.first_failing(numbers, self._is_spoiled)) is not None:
                raise ValueError(self._blame(rows, row))
            self._refuse_bad_tokens(rows, numbers)
            self._takes_non_finite.update(first_rows)

        if first_rows:
            yield probe

    def _is_spoiled(self, examples: Examples) -> bool:
        """Whether the model's own weights get a loss, or in training a gradient, not finite."""
        model, own = self._model, self._model.own_weights()
        arrays = model.template.structure.unflatten(model.template.match(own, "the model changed"))
        ops, batch = model.ops, Batch(examples, None, np.zeros(2, np.int32))
        trainable, others, batch = ops.as_arrays((arrays.trainable, arrays.non_trainable, batch))
        with model.in_use():
            if not self._training:
                return not ops.isfinite(
                    model.evaluate(trainable, others, model.no_totals(), batch).loss
                )
            gradients, step = model.gradients(trainable, others, model.no_totals(), batch)
        updated = (step.non_trainable[index] for index in model.updated)
        floats = [array for array in updated if dtypes.is_float(ops.dtype(array))]
        return not ops.all_finite([step.loss, *gradients, *floats])

    def _blame(self, rows: _Rows, row: int) -> str:
        """Names a cell that spoils the row by itself, since the model may take NaN in others."""
        examples = rows.examples.take([row])
        arrays, structure = examples.by_place(), nests.flatten(examples)[1]
        cells = [
            (place, column)
            for place, array in arrays.items()
            if dtypes.is_float(array.dtype)
            for column in np.flatnonzero(_by_column(~np.isfinite(array))).tolist()
        ]

        def spoils_alone(cell: tuple[Place, int]) -> bool:
            cleaned = {place: array.copy() for place, array in arrays.items()}
            for place, column in cells:
                if (place, column) != cell:
                    cleaned[place].reshape(-1, _width(arrays[place]))[:, column] = 0
            return self._is_spoiled(structure.unflatten(cleaned.values()))

        place, column = next(filter(spoils_alone, cells[:_PROBE_ROWS]), cells[0])
        array = arrays[place]
        is_nan = np.isnan(array.reshape(-1, _width(array))[:, column]).any()
        name = name_of(place, column if array.ndim == 2 else None, rows.data.columns)
        return (
            f"in {rows.locate(row)}, {name} is "
            f"{'NaN' if is_nan else f'infinite or too large for {array.dtype}'}, and the model "
            f"gets no finite {'gradient' if self._training else 'loss'} from it: fill the value, "
            "or leave the row out"
        )


class _Rows:
    """The rows that are being checked."""

    def __init__(self, examples: Examples, locate: Locate, data: FederatedData) -> None:
        self.examples, self.locate, self.data = examples, locate, data
        self.arrays = examples.by_place()

    def first_failing(self, numbers: np.ndarray, fails: Callable[[Examples], object]) -> int | None:
        for start in range(0, len(numbers), _PROBE_ROWS):
            batch = numbers[start : start + _PROBE_ROWS].tolist()
            if fails(self.examples.take(batch)):
                return next((row for row in batch if fails(self.examples.take([row]))), batch[0])
        return None


def _is_finite(array: np.ndarray) -> bool:
    """A finite sum of squares proves it in one pass, without a temporary array."""
    if array.dtype in (np.float32, np.float64) and array.flags.forc:
        flat = array.ravel("K")
        with np.errstate(over="ignore", invalid="ignore"):
            if np.isfinite(np.dot(flat, flat)):
                return True
    return bool(np.isfinite(array).all())


def _width(array: np.ndarray) -> int:
    """The columns of an array are along its last axis."""
    return int(array.shape[-1]) if array.ndim > 1 else 1


def _by_column(mask: np.ndarray) -> np.ndarray:
    """[rows, columns]: whether the row has a true value in that column."""
    return np.asarray(mask.reshape(len(mask), -1, _width(mask)).any(1))
