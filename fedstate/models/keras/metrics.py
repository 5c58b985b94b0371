"""The values of a compiled head's metrics."""

from __future__ import annotations

import re

import numpy as np

from fedstate.backends import Array, Backend
from fedstate.state.keras_internals import KerasModel, KerasObject


def results_of(ops: Backend, keras: KerasObject, head: KerasModel) -> dict[str, Array]:
    """As Keras gives them, but the AUC of rows that have only one class is NaN, and not 0."""
    results = head.get_metrics_result()
    # Keras 3 holds them in one metric, and adds the output's name and a number to theirs.
    metrics = (one for group in head.metrics for one in getattr(group, "metrics", None) or [group])
    names = iter(list(results))
    for metric in metrics:
        if isinstance(metric, keras.metrics.AUC):
            name = next(
                filter(re.compile(rf"(.*_)?{re.escape(metric.name)}(_\d+)?").fullmatch, names)
            )
            # At the lowest threshold, every row is taken for positive.
            counts = ops.stack([metric.true_positives[0], metric.false_positives[0]])
            nan = ops.cast(np.nan, ops.dtype(results[name]))
            results[name] = ops.where(ops.all(counts > 0), results[name], nan)
    return dict(results)
