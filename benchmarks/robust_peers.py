"""Times ByzFL, ByzPy and qora-fl in their own environment: python -m benchmarks.robust_peers CASE.

Each gets the form that it takes fastest, already flattened and stacked, and keeps its best turn.
"""

import sys
from collections.abc import Callable

import byzfl
import numpy as np
import qora
import torch
from byzpy.aggregators.coordinate_wise.median import CoordinateWiseMedian
from byzpy.aggregators.coordinate_wise.trimmed_mean import CoordinateWiseTrimmedMean
from byzpy.aggregators.geometric_wise.krum import Krum

from benchmarks.timing import print_result, seconds
from benchmarks.workloads import COHORTS


def calls(matrix: np.ndarray, f: int) -> dict[str, dict[str, Callable[[], object]]]:
    tensor = torch.from_numpy(matrix)
    rows, planes, share = list(tensor), list(matrix[:, None]), f / len(matrix)
    return {
        "median": {
            "ByzFL": lambda: byzfl.Median()(matrix),
            "ByzPy": lambda: CoordinateWiseMedian().aggregate(rows),
            "qora-fl": lambda: qora.ByzantineAggregator("median", 0.0).aggregate(planes),
        },
        "trimmed_mean": {
            "ByzFL": lambda: byzfl.TrMean(f)(matrix),
            "ByzPy": lambda: CoordinateWiseTrimmedMean(f).aggregate(rows),
            "qora-fl": lambda: qora.ByzantineAggregator("trimmed_mean", share).aggregate(planes),
        },
        "krum": {
            "ByzFL": lambda: byzfl.Krum(f + 1)(tensor),
            "ByzPy": lambda: Krum(f).aggregate(rows),
        },
        "geometric_median": {"ByzFL": lambda: byzfl.GeometricMedian()(tensor)},
        "centered_clipping": {"ByzFL": lambda: byzfl.CenteredClipping(tau=1.0)(tensor)},
    }


if __name__ == "__main__":
    cohort = COHORTS[sys.argv[1]]
    # In float32: on a CPU they are slower in half precision, or refuse it.
    flat = np.stack([np.concatenate(one, None, dtype=np.float32) for one in cohort.updates()])
    for rule, peers in calls(flat, cohort.byzantine).items():
        for peer, call in peers.items():
            times = [seconds(call) for _ in range(2)]
            print_result(rule=rule, peer=peer, ms=1e3 * min(times))
