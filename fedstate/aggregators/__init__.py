"""Rules that combine the clients' deltas into one."""

from fedstate.aggregators.average import mean
from fedstate.aggregators.centering import centered_clipping
from fedstate.aggregators.custom import from_function
from fedstate.aggregators.mixing import bucketed, mixed
from fedstate.aggregators.order_statistics import median, trimmed_mean
from fedstate.aggregators.selection import bulyan, krum
from fedstate.aggregators.weiszfeld import geometric_median
from fedstate.aggregators.wrappers import clipped, rank_clipped, zeroed
from fedstate.folds.aggregator import Aggregator, Context, Result
from fedstate.folds.cohort import Cohort, Selection
from fedstate.folds.norms import adaptive
from fedstate.privacy.epsilon import noise_multiplier_for
from fedstate.privacy.private_mean import private_mean

__all__ = [
    "Aggregator",
    "Cohort",
    "Context",
    "Result",
    "Selection",
    "adaptive",
    "bucketed",
    "bulyan",
    "centered_clipping",
    "clipped",
    "from_function",
    "geometric_median",
    "krum",
    "mean",
    "median",
    "mixed",
    "noise_multiplier_for",
    "private_mean",
    "rank_clipped",
    "trimmed_mean",
    "zeroed",
]
