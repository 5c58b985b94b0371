"""Picks the clients, labels and features out of one table."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from fedstate.data.arrays import UserData
from fedstate.data.classes import Classes, refuse_near_twins
from fedstate.settings import import_extra


class Picked(NamedTuple):
    x: UserData
    y: UserData
    client_ids: UserData
    sample_weight: UserData
    classes: Classes | None


def pick(
    frame: UserData, client: Hashable, label: UserData, features: UserData, weight: Hashable
) -> Picked:
    """The arguments are those of `FederatedData.from_frame`."""
    if isinstance(frame, (str, os.PathLike)):
        raise TypeError("frame must be a DataFrame: read the file first, as with pandas.read_csv")
    pandas = import_extra("pandas", "plot")
    frame = frame.to_pandas() if hasattr(frame, "to_pandas") else pandas.DataFrame(frame)
    if client not in frame.columns and client in frame.index.names:
        frame = frame.reset_index(client)
    taken = [client, *_names(label), *([] if weight is None else [weight])]
    if features is None:
        features = [name for name in frame.columns if name not in taken]
        _refuse_unknown(frame, taken)
        _refuse_unnamed(features)
    _refuse_unknown(frame, taken + _names(features))
    if not _names(features):
        raise ValueError("the frame has no column left for the features")
    if leaked := [name for name in _names(label) if name in _names(features)]:
        raise ValueError(f"the label {leaked[0]!r} is among the features")
    refuse_near_twins(frame[client].unique(), f"column {client!r}")
    y, classes = _selected(frame, label), None
    if isinstance(y, pandas.Series) and _is_text(pandas, y):
        y, classes = _as_numbers(pandas, y)
    weights = None if weight is None else frame[weight]
    return Picked(_selected(frame, features), y, frame[client], weights, classes)


def _names(choice: UserData) -> list[Hashable]:
    if isinstance(choice, Mapping):
        return [name for part in choice.values() for name in _names(part)]
    return [choice] if isinstance(choice, (str, int)) else list(choice)


def _selected(frame: UserData, choice: UserData) -> UserData:
    if isinstance(choice, Mapping):
        return {key: _selected(frame, part) for key, part in choice.items()}
    return frame[choice if isinstance(choice, (str, int)) else list(choice)]


def _refuse_unknown(frame: UserData, names: list[Hashable]) -> None:
    repeated = frame.columns[frame.columns.duplicated()]
    for name in names:
        if name in repeated:
            raise ValueError(f"the frame has two columns called {name!r}")
        if name not in frame.columns:
            known = list(map(str, frame.columns))
            nearest = difflib.get_close_matches(str(name), known, 5, 0)
            hint = "; check the separator and the header that it was read with"
            raise ValueError(f"the frame has no column {name!r}; the nearest are {nearest}{hint}")


def _refuse_unnamed(features: list[Hashable]) -> None:
    if unnamed := [name for name in features if re.fullmatch(r"Unnamed: \d+", str(name))]:
        raise ValueError(
            f"column {unnamed[0]!r} had no header, as a saved index has none: drop it, read the "
            "file with index_col=0, or list the features"
        )


def _is_text(pandas: UserData, column: UserData) -> bool:
    values = column.cat.categories if column.dtype == "category" else column
    return bool(pandas.api.types.infer_dtype(values) == "string")


def _as_numbers(pandas: UserData, labels: UserData) -> tuple[UserData, Classes]:
    """In the order of a categorical column's categories, or else sorted."""
    coded = labels.astype("category").cat
    classes = tuple(coded.categories)
    if (missing := np.flatnonzero(labels.isna())).size:
        raise ValueError(f"in row {missing[0]}, the label {labels.name!r} is missing")
    refuse_near_twins(classes, f"column {labels.name!r}")
    numbers = pandas.to_numeric(coded.categories.str.replace(",", "."), errors="coerce")
    if labels.dtype != "category" and 2 * numbers.notna().sum() >= len(classes):
        odd = [name for name, number in zip(classes, numbers, strict=True) if number != number]
        raise ValueError(
            f"the label {labels.name!r} is text that looks like numbers, such as "
            f"{(odd or classes)[0]!r}. Convert it with pandas.to_numeric or, if these are the "
            "names of classes, with .astype('category')."
        )
    return coded.codes.astype(np.int64), classes
