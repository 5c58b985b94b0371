"""Predictions, in batches of few shapes."""

from __future__ import annotations

import numpy as np

from fedstate.backends import Nest
from fedstate.data.arrays import UserData
from fedstate.data.examples import Columns, Examples, Reader
from fedstate.data.federated import FederatedData
from fedstate.models.intake import Intake, Piece
from fedstate.simulation.cohorts.schedule import bucket
from fedstate.simulation.planning.placement import Placement
from fedstate.state import leaves, nests

# Keras's own, for a model whose rows may affect each other.
_USUAL_BATCH = 32
_MOST_ROWS, _BATCH_BYTES = 2048, 16 << 20


def as_inputs(x: UserData, trained_on: FederatedData) -> FederatedData:
    """Rows without labels, with the columns that the model was trained on."""
    columns: Columns = {}
    own, owner = trained_on.sample.x, "the inputs"
    if hasattr(x, "columns") and not isinstance(own, np.ndarray):
        x = {key: x[list(trained_on.columns.get((0, key), ())) or key] for key in own}
    elif hasattr(x, "columns") and set(x.columns) > set(trained_on.columns.get((0,), [None])):
        x = x[list(trained_on.columns[0,])]
    # Only a model of several inputs takes a list for those.
    count = len(x) if isinstance(x, list) and not isinstance(own, list) else None
    rows = Examples(Reader(owner, columns).arrays(x, rows=count), ())
    if len(lengths := {len(array) for array in nests.leaves_of(rows)}) > 1 or not rows.rows:
        raise ValueError(f"the inputs must have rows, and equally many; found {sorted(lengths)}")
    return FederatedData([None], [rows.rows], rows, columns).with_columns_of(trained_on, owner)


class Predictor:
    def __init__(self, placement: Placement) -> None:
        self._placement, self._intake = placement, Intake(placement.model, training=False)
        self._predict = placement.compile(placement.model.predict)

    def __call__(self, weights: tuple[Nest, Nest], data: FederatedData) -> Nest:
        """NumPy arrays, in the form of the model's outputs."""
        model, rows = self._placement.model, data.load(0)
        model.refuse_unfit_text(data.sample, data.columns)
        mixes = model.traits.mixes_rows and model.traits.layers_mix_rows
        fitting = bucket(_BATCH_BYTES // max(model.traits.bytes_per_row, 1))
        size = _USUAL_BATCH if mixes else min(max(fitting, _USUAL_BATCH), _MOST_ROWS)
        size = min(size, max(bucket(rows.rows), _USUAL_BATCH))

        def batch(start: int) -> Nest:
            piece = Piece(rows.take(slice(start, start + size)), start)
            count = piece.examples.rows
            room = count if mixes or self._placement.plan.compile != "xla" else size
            staged, verify = self._intake.stage(data, [piece], room)
            verify()
            outputs = self._predict(*weights, staged.x)
            return nests.map_leaves(lambda x: leaves.to_numpy(x)[:count], outputs)

        with model.in_use():
            return nests.concatenated([*self._placement.in_order(batch, range(0, rows.rows, size))])
