"""Times one simulator on one workload, in its own environment, and prints a line of JSON."""

import importlib
import json
import resource
import sys
import time

import numpy as np

from benchmarks.workloads import WORKLOADS

simulator, workload = sys.argv[1:]
module = importlib.import_module(f"benchmarks.simulators.with_{simulator}")
stamps = [time.perf_counter()]


def enough() -> bool:
    """After the first round: three more, and three seconds."""
    stamps.append(time.perf_counter())
    return len(stamps) > 4 and stamps[-1] - stamps[1] > 3


module.run(WORKLOADS[workload], enough)
first, *later = np.diff(stamps).tolist()
result = {"first_s": first, "ms": 1e3 * float(np.median(later))}
result["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps(result), flush=True)
