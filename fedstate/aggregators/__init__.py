"""Rules that combine the clients' deltas into one."""

from fedstate.aggregators.accounting import noise_multiplier_for
from fedstate.aggregators.average import mean
from fedstate.aggregators.base import Aggregator, Context, Result
from fedstate.aggregators.cohort import Cohort, Selection
from fedstate.aggregators.custom import from_function
from fedstate.aggregators.norms import adaptive
from fedstate.aggregators.order_statistics import median, trimmed_mean
from fedstate.aggregators.privacy import private_mean
from fedstate.aggregators.selection import bulyan, krum
from fedstate.aggregators.weiszfeld import geometric_median
from fedstate.aggregators.wrappers import clipped, zeroed

__all__ = [
    "Aggregator",
    "Cohort",
    "Context",
    "Result",
    "Selection",
    "adaptive",
    "bulyan",
    "clipped",
    "from_function",
    "geometric_median",
    "krum",
    "mean",
    "median",
    "noise_multiplier_for",
    "private_mean",
    "trimmed_mean",
    "zeroed",
]
