"""Turns one array, list, Series or DataFrame into a NumPy array of numbers or of text."""

from __future__ import annotations

import numbers
import re
import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedstate.backends import Array, backend_of, dtypes

# What users hold their rows in: arrays, lists, DataFrames and data sets, or dicts of those.
UserData: TypeAlias = Any
ColumnNames = tuple[Hashable, ...]

_NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?")
_MASKED = "is masked: fill it, as with array.filled(0), or leave the row out"
_TIME = "is a date or a time: turn it into a number, or leave the column out"
_MISSING = "is missing ({!r}): fill it, or leave the row out"


class BadCellError(ValueError):
    """A value that cannot be trained on. Whoever knows the rows' owner can word it better."""

    def __init__(self, row: int, column: int | None, problem: str, name: str = "a value") -> None:
        super().__init__(f"in row {row}, {name} {problem}")
        self.row, self.column, self.problem = row, column, problem


class Table(NamedTuple):
    """An array, with the names of its columns and the index of its rows if it came with those."""

    array: np.ndarray
    columns: ColumnNames | None
    labels: UserData


def read(value: UserData, name: str) -> Table:
    """Without a copy where that is possible. Raises `BadCellError` for a masked or missing cell."""
    names = getattr(value, "column_names", getattr(value, "columns", None))
    columns = None if names is None else tuple(names)
    index = getattr(value, "index", None)
    refuse_masked(value, name)
    if is_pandas := hasattr(index, "equals"):
        _refuse_unfit_columns(value)
    try:
        array = _as_array(value, is_pandas)
    except BadCellError:
        raise
    except ValueError as error:
        raise ValueError(f"the rows of {name} differ in shape; pad them to one length") from error
    if array.ndim == 0:
        raise TypeError(f"{name} must be an array of numbers or text, found {type(value).__name__}")
    if array.dtype.kind in "mM":
        raise BadCellError(0, None, _TIME)
    if array.dtype.names:
        raise TypeError(f"{name} has named fields; pass pandas.DataFrame({name.split()[0]})")
    return Table(array, columns, index if is_pandas else None)


def refuse_masked(value: UserData, name: str) -> None:
    """NumPy would hand over the value under a mask."""
    if (masked := sys.modules.get("numpy.ma")) is None:
        return
    if isinstance(value, (list, tuple)):
        if any(issubclass(kind, masked.MaskedArray) for kind in set(map(type, value))):
            for row, item in enumerate(value):
                if masked.is_masked(item):
                    raise BadCellError(row, None, _MASKED, name)
    elif isinstance(value, masked.MaskedArray) and masked.is_masked(value):
        raise _bad_cell(np.argwhere(np.atleast_1d(value.mask))[0], _MASKED, name)


def _as_array(value: UserData, is_pandas: bool) -> np.ndarray:
    if isinstance(value, np.memmap):
        return value
    if is_pandas and value.ndim == 2 and _has_flags_and_numbers(list(value.dtypes)):
        # As after `get_dummies`. pandas would make a Python object of every cell.
        has_floats = any(dtype.kind == "f" for dtype in value.dtypes)
        return value.to_numpy(np.float64 if has_floats else np.int64)
    array = backend_of(value).to_numpy(value)
    if array.dtype.kind in "SU" and isinstance(value, (list, tuple)):
        # NumPy writes the numbers of such a list as text, and a blank cell as "nan".
        _refuse_mixed(np.array(value, object))
    if array.dtype.kind != "O" or not array.ndim or _is_text(array):
        return array
    # As a DataFrame of mixed columns gives, or a Series of arrays.
    cells = array.tolist()
    if (array := np.array(cells)).dtype.kind not in "OSU":
        return array
    _refuse_mixed(objects := np.array(cells, object))
    return objects if _is_text(objects) else objects.astype(np.float64)


def _has_flags_and_numbers(kinds: Sequence[UserData]) -> bool:
    letters = {dtype.kind if isinstance(dtype, np.dtype) else "O" for dtype in kinds}
    return "b" in letters and len(letters) > 1 and letters <= set("biuf")


def _refuse_unfit_columns(frame: UserData) -> None:
    """pandas would turn its NA into NaN, and dates into counts of nanoseconds."""
    is_frame = frame.ndim == 2
    for column, dtype in enumerate(frame.dtypes if is_frame else [frame.dtype]):
        place = column if is_frame else None
        if dtype.kind in "mM" and len(frame):
            raise BadCellError(0, place, _TIME)
        if not isinstance(dtype, np.dtype):
            cells = frame.iloc[:, column] if is_frame else frame
            if (missing := np.flatnonzero(cells.isna())).size:
                raise BadCellError(int(missing[0]), place, _MISSING.format(cells.iloc[missing[0]]))


def _refuse_mixed(cells: np.ndarray) -> None:
    """Raises unless the cells are all numbers or all text."""
    if _is_text(cells):
        return
    is_text = np.frompyfunc(lambda cell: isinstance(cell, (str, bytes)), 1, 1)(cells).astype(bool)
    has_text = np.broadcast_to(is_text.any(0), cells.shape)
    for place, cell in np.ndenumerate(cells):
        is_number = isinstance(cell, (numbers.Number, np.bool_))
        is_blank = cell is None or type(cell).__name__ in ("NAType", "NaTType")
        if is_blank or (is_number and has_text[place] and cell != cell):
            raise _bad_cell(place, _MISSING.format(cell))
        if not (is_number or is_text[place]):
            is_time = hasattr(cell, "isoformat") or hasattr(cell, "total_seconds")
            raise _bad_cell(
                place, _TIME if is_time else f"is a {type(cell).__name__}, not a number"
            )
    if is_text.any():
        raise _bad_cell(
            _first_text(cells, is_text),
            "is text beside numbers: encode the column, as with pandas.get_dummies or to_numeric, "
            "leave it out, or give the model an input for each column with dict(frame)",
        )


def _first_text(cells: np.ndarray, is_text: np.ndarray) -> Array:
    """One stray word makes text of a whole column of numbers, so a word goes before a number."""
    places = np.argwhere(is_text)
    words = (place for place in places if not _NUMBER.fullmatch(str(cells[tuple(place)])))
    return next(words, places[0])


def _bad_cell(place: Array, problem: str, name: str = "a value") -> BadCellError:
    return BadCellError(int(place[0]), int(place[1]) if len(place) == 2 else None, problem, name)


def _is_text(array: np.ndarray) -> bool:
    return dtypes.is_text(array.dtype) and all(isinstance(x, (str, bytes)) for x in array.flat)
