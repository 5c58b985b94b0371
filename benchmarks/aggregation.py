"""The rules on updates in host memory, beside Flower's."""

from __future__ import annotations

import functools
import subprocess
import sys
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

import fedstate as fs
from benchmarks.timing import median_ms, print_table, seconds
from benchmarks.workloads import random_updates, resnet18_shapes
from fedstate import aggregators as rules

RULES = {
    "mean": rules.mean(),
    "median": rules.median(),
    "trimmed_mean": rules.trimmed_mean(0.1),
    "krum": rules.krum(3),
    "bulyan": rules.bulyan(3),
    "geometric_median": rules.geometric_median(),
    "clipped(mean)": rules.clipped(rules.mean(), 1.0),
    "zeroed(mean)": rules.zeroed(rules.mean(), 10.0),
    "private_mean": rules.private_mean(1.0, 1.0, 32),
}


def beside_flower() -> None:
    """32 ResNet-18 updates. Of Flower's two APIs the faster counts."""
    updates = random_updates(resnet18_shapes(), 32)
    counts = np.random.default_rng(0).integers(10, 500, len(updates)).tolist()
    sent = [fs.ClientUpdate(fs.ModelWeights(u), n) for u, n in zip(updates, counts, strict=True)]
    state, rows = fs.Server().initialize(sent[0].model), []
    for name, rule in RULES.items():
        call = functools.partial(fs.aggregate, updates, counts, rule)
        first, ours = 1e3 * seconds(call), median_ms(call)
        served = median_ms(functools.partial(fs.Server(rule).next, state, sent))
        flower = flower_ms(name, updates, counts)
        rows.append([name, ours, first, served, flower, flower and flower / ours, peak_mb(call)])
    header = [
        "Rule",
        "aggregate, ms",
        "First call, ms",
        "Server.next, ms",
        "Flower, ms",
        "Our lead",
    ]
    print_table([*header, "Extra memory, MB"], rows)


def other_sizes() -> None:
    """Cohorts and models that nothing was tuned to."""
    cases: dict[str, Any] = {
        "3 x ResNet-18": (3, resnet18_shapes()),
        "100 x 1M values": (100, [(1000, 1000)]),
        "1,000 x 100k values": (1000, [(1000, 100)]),
        "32 x 500 leaves of 100": (32, [(10, 10)] * 500),
        "10 x 6 leaves of 100": (10, [(10, 10)] * 6),
    }
    names, rows = ["mean", "median", "krum", "bulyan", "geometric_median"], []
    for case, (clients, shapes) in cases.items():
        updates, row = random_updates(shapes, clients), []
        hostile = (clients - 3) // 8
        sized = {**RULES, "krum": rules.krum(hostile), "bulyan": rules.bulyan(hostile)}
        for name in names:
            row.append(median_ms(functools.partial(fs.aggregate, updates, None, sized[name]), 0.5))
        flower = [flower_ms(name, updates, [1] * clients, 0.5) for name in names[:2]]
        rows.append([case, *row, *flower])
    print_table(["Cohort, in ms", *names, "Flower's mean", "Flower's median"], rows)


def stream_and_import() -> None:
    size = 1_000_000
    state = fs.Server().initialize(fs.ModelWeights([np.zeros(size, np.float32)]))

    def serve() -> None:
        models = (fs.ModelWeights([np.full(size, i, np.float32)]) for i in range(1000))
        fs.Server().next(state, (fs.ClientUpdate(model, 1) for model in models))

    def python(code: str) -> float:
        return median_ms(lambda: subprocess.run([sys.executable, "-c", code], check=True))

    rows = [
        ["Server.next on a generator of 1,000 updates of 4 MB, peak MB", peak_mb(serve)],
        ["The same, ms", median_ms(serve)],
        ["import fedstate, ms", python("import fedstate") - python("pass")],
    ]
    print_table(["Work", "Result"], rows)


def flower_replies(updates: list[list[np.ndarray]], counts: list[int]) -> list[Any]:
    from flwr import app

    def reply(node: int) -> Any:
        content: dict[str, Any] = {
            "arrays": app.ArrayRecord(updates[node]),
            "metrics": app.MetricRecord({"num-examples": counts[node]}),
        }
        metadata = app.Metadata(1, str(node), node + 2, 1, "", "", 0.0, 1e9, "train")
        received: Any = app.Message  # As Flower builds the messages that it receives.
        return received(app.RecordDict(content), metadata=metadata)

    return list(map(reply, range(len(updates))))


def strategy_ms(strategy: Any, updates: Any, counts: list[int], turns: int = 3) -> float:
    """Flower's strategies use up their replies, so each turn gets new ones, untimed."""
    calls = (
        functools.partial(strategy.aggregate_train, 1, flower_replies(updates, counts))
        for _ in range(turns)
    )
    return 1e3 * min(map(seconds, calls))


def flower_ms(name: str, updates: Any, counts: list[int], budget: float = 3.0) -> float | None:
    from flwr.server.strategy import aggregate as old
    from flwr.serverapp import strategy as new

    pairs = list(zip(updates, counts, strict=True))
    apis: dict[str, Any] = {
        "mean": (lambda: old.aggregate(pairs), new.FedAvg),
        "median": (lambda: old.aggregate_median(pairs), new.FedMedian),
        "trimmed_mean": (
            lambda: old.aggregate_trimmed_avg(pairs, 0.1),
            lambda: new.FedTrimmedAvg(beta=0.1),
        ),
        "krum": (lambda: old.aggregate_krum(pairs, 3, 0), lambda: new.Krum(num_malicious_nodes=3)),
    }
    if name not in apis:
        return None
    function, strategy = apis[name]
    return min(median_ms(function, budget), strategy_ms(strategy(), updates, counts))


def peak_mb(function: Callable[[], Any]) -> float:
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6
