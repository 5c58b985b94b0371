"""Our strategy's `aggregate_train` beside Flower's, on 32 ResNet-18 replies."""

from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp import strategy

import fedstate as fs
from benchmarks.aggregation import strategy_ms
from benchmarks.timing import print_table
from benchmarks.workloads import random_updates, resnet18_shapes
from fedstate.flower import Strategy


def run() -> None:
    updates, counts, rows = random_updates(resnet18_shapes(), 32), list(range(10, 42)), []
    pairs: list[tuple[Any, Any]] = [
        (strategy.FedAvg(), fs.aggregators.mean()),
        (strategy.FedMedian(), fs.aggregators.median()),
    ]
    for theirs, rule in pairs:
        ours = Strategy(fs.Server(rule))
        ours.initialize(ArrayRecord(updates[0]))
        times = [strategy_ms(each, updates, counts) for each in (ours, theirs)]
        rows.append([type(theirs).__name__, *times, times[1] / times[0]])
    print_table(["Strategy", "Ours, ms", "Flower, ms", "Our lead"], rows)
