"""Refuses text that the model cannot take, before a framework fails on it without naming it."""

from __future__ import annotations

from fedstate.backends import dtypes
from fedstate.backends.compiled import GraphBackend
from fedstate.data.examples import Columns, Examples, name_of
from fedstate.models.keras.packages import inputs_for
from fedstate.state.keras_internals import KerasModel


def refuse_unfit(ops: GraphBackend, model: KerasModel, sample: Examples, columns: Columns) -> None:
    """`sample` is one row, which shows the form of all."""
    places = [place for place, array in sample.by_place().items() if dtypes.is_text(array.dtype)]
    names = [
        name_of(place, column, columns)
        for place in places
        for column in (range(len(columns[place])) if place in columns else [None])
    ]
    if not places:
        return
    if places[-1][0]:
        raise TypeError(
            f"{names[-1]} is text: number the classes, as np.unique(return_inverse=True) does"
        )
    try:
        model(ops.as_arrays(inputs_for(ops, model, sample.x)))
    except Exception as error:
        raise TypeError(
            f"{', '.join(names[:8])} {'is' if len(names) == 1 else 'are'} text, and the model "
            f"fails on a row: {error}\nEncode text as numbers or, on TensorFlow, give the model a "
            "layer such as StringLookup."
        ) from error
