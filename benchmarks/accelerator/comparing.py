"""What the checks of every framework share."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import fedstate as fs
from benchmarks.aggregation import RULES
from benchmarks.timing import print_result
from benchmarks.workloads import WORKLOADS
from fedstate.parity.elsewhere import summary
from fedstate.state import leaves, nests

MOMENTUM = fs.Server(optimizer=fs.optimizers.sgd(1.0, 0.9))
# The largest relative error of a round, of a rule, and of the noise's measured spread.
ROUND, RULE, NOISE = 1e-2, 1e-4, 0.05
# A name, a function that measures an error, and its limit.
Check = tuple[str, Callable[[], float], float]


def flat(nest: Any) -> np.ndarray:
    return np.concatenate([leaves.to_numpy(x).ravel() for x in nests.leaves_of(nest)], dtype=float)


def error(found: Any, expected: Any, origin: Any = 0.0) -> float:
    """The distance, as a share of the way from `origin` to `expected`."""
    way = flat(expected) - flat(origin)
    return float(np.linalg.norm(flat(found) - flat(expected)) / np.linalg.norm(way))


def require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def uneven_clients(name: str = "mlp") -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Five clients of the workload, whose last batches are short."""
    workload = WORKLOADS[name]._replace(rows=2 * WORKLOADS[name].batch_size)
    rows = enumerate(workload.clients()[:5])
    return {i: (x[: len(x) - i], y[: len(y) - i]) for i, (x, y) in rows}


def rule_error(name: str, device: Any) -> float:
    """On updates of which one has a NaN: stacked, and for the mean and median as a list too."""
    rng = np.random.default_rng(0)
    stacked = [rng.normal(size=(17, *shape)).astype("f4") for shape in [(40, 30), (7,)]]
    stacked[1][5, 2] = np.nan
    counts = rng.integers(1, 50, 17)
    rule = fs.aggregators.private_mean(1.0, 0.0, 16) if name == "private_mean" else RULES[name]
    forms: list[Any] = [fs.Stacked(device.place(stacked))]
    if name in ("mean", "median"):
        forms.append(device.place([list(one) for one in zip(*stacked, strict=True)]))
    with warnings.catch_warnings(record=True) as dropped:
        warnings.simplefilter("always")
        expected, *found = (fs.aggregate(x, counts, rule) for x in (fs.Stacked(stacked), *forms))
    named = sum("client 5" in str(warning.message) for warning in dropped)
    require(named == 1 + len(forms), "the client with NaN was not dropped")
    device.require_there("the result", found)
    return max(error(result, expected) for result in found)


def noise_error(simulate: Callable[..., fs.Simulation], device: Any) -> float:
    """Updates that are clipped to nothing beside the noise, so that a round's step is its noise."""
    data = fs.FederatedData.from_clients(uneven_clients())
    sim = simulate(data, server=fs.Server(fs.aggregators.private_mean(1e-3, 1000.0, 4)))
    first = sim.initialize()
    states = [sim.next(first, clients)[0] for clients in (None, None, [0, 1], [])]
    device.require_there("the weights", [state.model for state in states])
    noise = np.array([flat(state.model) - flat(first.model) for state in states])
    require(np.abs(np.corrcoef(noise) - np.eye(4)).max() < 0.05, "the noise is not fresh")
    ledger = states[0].delta_aggregate_state["privacy"].tolist()
    require(ledger == [[1000, 0.8, 0, 1]], f"the ledger is {ledger}")
    return float(np.abs(noise.std(1) / 0.25 - 1).max())


def print_checks(checks: Iterable[Check], reseed: Callable[[int], object]) -> None:
    for name, check, limit in checks:
        reseed(0)
        try:
            found = check()
        except Exception as fault:
            traceback.print_exc()
            print_result(check=name, problem=f"FAILED: {summary(fault)}")
        else:
            problem = None if found <= limit else "FAILED"
            print_result(check=name, error=found, limit=limit, problem=problem)
