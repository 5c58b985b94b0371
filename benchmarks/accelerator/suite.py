"""Runs the steps, most important first, until they are done or the time is up.

Each step has a process of its own, and this one imports no framework: a TPU serves one process
at a time, and JAX and PyTorch would each hold on to a GPU's memory.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

from benchmarks import rounds
from benchmarks.timing import print_table, results_of
from benchmarks.workloads import WORKLOADS

_SECONDS, _STEP_SECONDS = 460, 150
# The rules are timed after these workloads, and before the others.
_HEADLINE = ("mlp", "cnn", "lstm")
_PEERS = ("fedjax", "pfl")
_RULES = ("mean", "median", "krum")
# Ours on Keras and on PyTorch, each with the module of its checks.
_CHECKS = {"fedstate": "checks", "fedstate_torch": "torch_checks"}
_OUT_OF_TIME = "out of time"
Result = dict[str, Any]


class _Steps:
    def __init__(self, device: str | None) -> None:
        self._end = time.monotonic() + _SECONDS
        self.environment = dict(os.environ)
        if importlib.util.find_spec("jax"):
            self.environment.setdefault("KERAS_BACKEND", "jax")
        if device == "cpu":
            self.environment.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")

    def run(self, module: str, *arguments: str, python: str = sys.executable) -> list[Result]:
        """What the step printed. If it did not end well, the last result has a `problem`."""
        left = min(self._end - time.monotonic(), _STEP_SECONDS)
        if left < 10:
            return [{"problem": _OUT_OF_TIME}]
        print(f"{module} {' '.join(arguments)}", file=sys.stderr, flush=True)
        command = [python, "-m", f"benchmarks.{module}", *arguments]
        results, status, log = results_of(command, self.environment, left)
        if status or any(result.get("problem") for result in results):
            print(log, file=sys.stderr)
        return results + [{"problem": "failed" if status else _OUT_OF_TIME}] * (status != 0)


def run(device: str | None, workloads: Sequence[str] | None, peers: Sequence[str]) -> None:
    """Exits with an error if a check fails, or if fedstate fails in a timing."""
    started, steps = time.monotonic(), _Steps(device)
    ours, checks = _installed(device), []
    for library in ours:
        machine, *found = steps.run(f"accelerator.{_CHECKS[library]}", device or "best")
        if "problem" in machine:
            sys.exit("the checks could not start")
        device, size = machine["device"], "small" if machine["device"] == "cpu" else "full"
        print(f"{machine['description']}{'; small sizes, not figures' * (size == 'small')}\n")
        columns = ("check", "error", "limit")
        rows = [[*map(check.get, columns), check.get("problem") or "passed"] for check in found]
        print_table(["Check", "Error", "Limit", "Result"], rows)
        checks += found
    assert device

    names = list(workloads or (["mlp"] if size == "small" else WORKLOADS))
    pythons = dict.fromkeys(ours, sys.executable) | {
        peer: python for peer in _PEERS if peer in peers and (python := _python_with(peer))
    }
    timed: dict[str, dict[str, Result]] = {}

    def time_rounds(chosen: Sequence[str]) -> None:
        for name in chosen:
            timed[name] = {
                simulator: steps.run("simulators", simulator, name, size, python=python)[-1]
                for simulator, python in pythons.items()
                if rounds.can_run(simulator, name)
            }

    time_rounds([name for name in names if name in _HEADLINE])
    rules = {name: steps.run("accelerator.rules", name, device, size, *_RULES) for name in ours}
    if "pfl" in peers and (python := _python_with("pfl") or _python_with("torch")):
        rules["PyTorch"] = steps.run(
            "accelerator.rules", "torch", device, size, *_RULES, python=python
        )
    for index, rule in enumerate(_RULES):
        by_library = {name: found[min(index, len(found) - 1)] for name, found in rules.items()}
        timed[f"{rule} of 32 updates"] = by_library
    time_rounds([name for name in names if name not in _HEADLINE])
    _print_times(timed, device)
    print(f"This took {time.monotonic() - started:.0f} s.")
    has_failed = any(x[name].get("problem") == "failed" for x in timed.values() for name in ours)
    if has_failed or any(check.get("problem") for check in checks):
        sys.exit("FAILED")


def _installed(device: str | None) -> list[str]:
    """Those of `_CHECKS` that can run here."""
    has = importlib.util.find_spec
    on_torch = has("torch") and device != "tpu" and not has("libtpu")
    on_keras = has("jax") or has("tensorflow") or not on_torch
    return [name for name, can_run in zip(_CHECKS, (on_keras, on_torch), strict=True) if can_run]


def _python_with(package: str) -> str | None:
    """This Python, or that of an environment that `benchmarks rounds` made. Nothing is fetched."""
    return sys.executable if importlib.util.find_spec(package) else rounds.python_of(package)


def _print_times(timed: dict[str, dict[str, Result]], device: str) -> None:
    rows = []
    for work, turn in timed.items():
        # A peer that fell back to the CPU is shown, but gives us no lead.
        rivals = [
            x["ms"] for k, x in turn.items() if k not in _CHECKS and x.get("device") == device
        ]
        for library, found in turn.items():
            lead = (
                min(rivals) / found["ms"]
                if library in _CHECKS and rivals and "ms" in found
                else None
            )
            time_ = found.get("problem") or found["ms"]
            rows.append([work, library, found.get("device"), time_, lead, found.get("first_s")])
    print_table(
        ["Work", "Library", "Device", "Time, ms", "Lead over the fastest peer", "First call, s"],
        rows,
    )
