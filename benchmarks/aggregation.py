"""The rules on updates in host memory, beside Flower's, ByzFL's, ByzPy's and qora-fl's."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import fedstate as fs
from benchmarks.rounds import installed
from benchmarks.timing import median_ms, print_table, results_of, seconds
from benchmarks.workloads import COHORTS, Cohort
from fedstate import aggregators as rules
from fedstate.backends.cpu import threads


def rules_for(clients: int, f: int) -> dict[str, rules.Aggregator]:
    return {
        "mean": rules.mean(),
        "median": rules.median(),
        "trimmed_mean": rules.trimmed_mean(f / clients),
        "krum": rules.krum(f),
        "geometric_median": rules.geometric_median(),
        "centered_clipping": rules.centered_clipping(1.0),
        "bulyan": rules.bulyan(min(f, (clients - 3) // 4)),
        "mixed(median)": rules.mixed(rules.median(), f),
        "bucketed(median)": rules.bucketed(rules.median(), 2),
        "rank_clipped(median)": rules.rank_clipped(rules.median(), f),
        "clipped(mean)": rules.clipped(rules.mean(), 1.0),
        "zeroed(mean)": rules.zeroed(rules.mean(), 10.0),
        "private_mean": rules.private_mean(1.0, 1.0, clients),
    }


RULES = rules_for(32, 3)


def beside_peers() -> None:
    """Every rule on 32 ResNet-18 updates, through `aggregate` and through a server."""
    name, cohort = next(iter(COHORTS.items()))
    updates, counts, rows = cohort.updates(), _counts(cohort), []
    peers = _fastest_peers(name, updates, counts)
    sent = [fs.ClientUpdate(fs.ModelWeights(u), n) for u, n in zip(updates, counts, strict=True)]

    def served(server: fs.Server) -> float:
        state = server.next(server.initialize(sent[0].model), sent)[0]
        return median_ms(functools.partial(server.next, state, sent))

    rows.append(["one plain read", median_ms(functools.partial(_read, updates)), *[None] * 5])
    for label, rule in RULES.items():
        call = functools.partial(fs.aggregate, updates, counts, rule)
        ours, (theirs, peer) = median_ms(call), peers.get(label, (None, None))
        lead = theirs and theirs / ours
        rows.append([label, ours, served(fs.Server(rule)), peer, theirs, lead, peak_mb(call)])
    adam = served(fs.Server(optimizer=fs.optimizers.adam(0.01)))
    rows.append(["mean and Adam", None, adam, *[None] * 4])
    header = ["Rule", "aggregate, ms", "Server.next, ms", "Fastest peer", "Its ms", "Our lead"]
    print_table([*header, "Extra memory, MB"], rows)


def other_sizes() -> None:
    """Other cohorts and models, with the lead over the fastest peer on each."""
    names, rows = [*RULES][:5], []
    for case, cohort in [*COHORTS.items()][1:]:
        updates, counts, row = cohort.updates(), _counts(cohort), [case]
        peers, sized = (
            _fastest_peers(case, updates, counts),
            rules_for(cohort.clients, cohort.byzantine),
        )
        for name in names:
            ours = median_ms(functools.partial(fs.aggregate, updates, counts, sized[name]), 1)
            row.append(f"{ours:.3g} ms, {peers[name][0] / ours:.3g}x {peers[name][1]}")
        rows.append(row)
    print_table(["Cohort", *names], rows)


def crowds() -> None:
    """The rules that compare all pairs, on very many clients."""
    rows = []
    for name, clients in (("geometric_median", 10_000), ("krum", 10_000), ("bulyan", 1_000)):
        updates, rule = (
            Cohort(clients, [(2000,)]).updates(),
            rules_for(clients, clients // 10)[name],
        )
        call = functools.partial(fs.aggregate, updates, None, rule)
        rows.append([name, f"{clients:,}", median_ms(call), peak_mb(call)])
    print_table(["Rule, on 2,000 values", "Clients", "ms", "Extra memory, MB"], rows)


def first_calls() -> None:
    """In a new process: with no compiled kernel on the machine, and with them in the cache."""
    code = (
        "import fedstate as fs, numpy as np\n"
        "from benchmarks.timing import print_result, seconds\n"
        "x = list(np.random.default_rng(0).random((32, 1000), 'f4'))\n"
        "print_result(s=seconds(lambda: fs.aggregate(x, None, fs.aggregators.{})))"
    )
    rows = []
    for rule in ("mean()", "median()", "krum(3)", "mixed(fs.aggregators.median(), 3)"):
        with tempfile.TemporaryDirectory() as cache:
            command, own = [sys.executable, "-c", code.format(rule)], {"NUMBA_CACHE_DIR": cache}
            times = [results_of(command, os.environ | own)[0][0]["s"] for _ in "ab"]
        rows.append([rule.replace("fs.aggregators.", ""), *times])
    print_table(["First call", "On a new machine, s", "Afterwards, s"], rows)


def _counts(cohort: Cohort) -> list[int]:
    return np.random.default_rng(0).integers(10, 500, cohort.clients).tolist()


def _read(updates: list[list[np.ndarray]]) -> None:
    """Each leaf's product with itself, on every core."""
    with threads.SERIAL_BLAS, ThreadPoolExecutor(threads.cores()) as pool:
        list(pool.map(lambda leaves: [np.vdot(x, x) for x in leaves], updates))


def _fastest_peers(case: str, updates: Any, counts: list[int]) -> dict[str, tuple[float, str]]:
    """For each rule that a peer has, the best time and whose it is."""
    results, status, log = results_of([installed("robust"), "-m", "benchmarks.robust_peers", case])
    if status:
        raise RuntimeError(f"the peers ended with status {status}:\n{log}")
    # Flower's Krum, a loop over all pairs in Python, takes too long on large cohorts.
    for name in ("mean", "median", "trimmed_mean"):
        results.append({"rule": name, "peer": "Flower", "ms": flower_ms(name, updates, counts, 1)})
    return {x["rule"]: (x["ms"], x["peer"]) for x in sorted(results, key=lambda x: -x["ms"])}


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
