"""A coordinate-wise rule on a cohort so small that setting up a fold would be most of the work."""

from __future__ import annotations

import numpy as np

from fedstate.aggregators.average import Mean
from fedstate.aggregators.base import Aggregator
from fedstate.aggregators.order_statistics import Median, TrimmedMean
from fedstate.backends import NUMPY, host_rows
from fedstate.backends.host_leaves import Flat
from fedstate.backends.tiles import Spec, tiling


def of_small_cohort(
    rule: Aggregator, specs: tuple[Spec, ...], clients: list[list[np.ndarray]], weights: list[float]
) -> list[np.ndarray] | None:
    """The result for validated clients; None if any must be left out, cast or read in tiles."""
    is_plain = type(rule) in (Median, TrimmedMean) or (type(rule) is Mean and rule.weighted)
    if not is_plain or NUMPY.working_specs(specs) != specs:
        return None
    plan = tiling(specs, host_rows.TILE_WIDTH)
    rows = host_rows.HostRows(NUMPY, specs, [(one, None) for one in clients], len(clients))
    is_enough = len(clients) >= rule.min_clients and min(weights) > 0
    if not is_enough or (matrix := rows.small_matrix(plan)) is None:
        return None
    if not NUMPY.all_finite([matrix]):
        return None
    with NUMPY.computing_on(specs):
        if isinstance(rule, (Median, TrimmedMean)):
            flat = rule.of_columns(NUMPY, matrix, np.ones(len(clients), bool))
        else:
            flat = np.dot(np.divide(weights, sum(weights)).astype(matrix.dtype), matrix)
    return list(Flat({specs[0].dtype: flat}, plan)) if NUMPY.all_finite([flat]) else None
