"""Checkpoints beside plain safetensors, and what a long, watched run costs."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pathlib
import statistics
import tempfile
from typing import Any

import numpy as np
import psutil
import safetensors.numpy

import fedstate as fs
from benchmarks.aggregation import peak_mb
from benchmarks.timing import print_table, seconds
from benchmarks.workloads import WORKLOADS


def checkpoints() -> None:
    """A state of 1 GB; the two take turns, and the median of five counts."""
    leaves = [np.random.default_rng(i).random(5_000_000, np.float32) for i in range(50)]
    state = fs.ServerState(fs.ModelWeights(leaves))
    with tempfile.TemporaryDirectory() as folder:
        ours, plain = pathlib.Path(folder, "ours"), pathlib.Path(folder, "plain")

        def save_plain() -> None:
            safetensors.numpy.save_file({str(i): leaf for i, leaf in enumerate(leaves)}, plain)
            for path in (plain, folder):
                descriptor = os.open(path, os.O_RDONLY)
                os.fsync(descriptor)
                os.close(descriptor)

        cases: dict[str, Any] = {
            "save": (lambda: fs.checkpoint.save(ours, state), save_plain),
            "load": (lambda: fs.checkpoint.load(ours), lambda: safetensors.numpy.load_file(plain)),
        }
        rows = []
        for name, calls in cases.items():
            a, b = 1e3 * np.median([list(map(seconds, calls)) for _ in range(5)], 0)
            rows.append([name, a, b, a / b, peak_mb(calls[0])])
    print_table(["1 GB", "Ours, ms", "safetensors, ms", "Ratio", "Allocated, MB"], rows)


def long_run() -> None:
    from benchmarks.simulators.with_fedstate import simulation

    sim, process = simulation(WORKLOADS["mlp"]), psutil.Process()
    state, _ = sim.run(sim.initialize(), 20)
    early = process.memory_info().rss / 1e6
    times: dict[bool, list[float]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        # Short stretches by turns, so that a busy machine slows both alike.
        for stretch in range(66):
            watched = stretch % 2 == 1

            def advance(watched: bool = watched) -> None:
                nonlocal state
                options: Any = {"progress": True, "log_dir": folder} if watched else {}
                state, _ = sim.run(state, state.round_num + 30, **options)

            times[watched].append(1e3 * seconds(advance) / 30)
        saving: dict[str, list[float]] = {"overlapped": [], "in turn": []}
        for stretch, mode in enumerate([*saving] * 8):
            waits = (lambda *_: False) if mode == "in turn" else None
            run = functools.partial(
                sim.run,
                state,
                state.round_num + 30,
                on_round=waits,
                checkpoint_dir=f"{folder}/{stretch}",
            )
            saving[mode].append(1e3 * seconds(run) / 30)
    rows = [
        ["Memory after 20 rounds, MB", early],
        [f"Memory after {state.round_num:,} rounds, MB", process.memory_info().rss / 1e6],
        ["Round, ms", statistics.median(times[False])],
        ["Round with progress bar and logs, ms", statistics.median(times[True])],
        *(
            [f"Round with a checkpoint, {mode}, ms", statistics.median(x)]
            for mode, x in saving.items()
        ),
    ]
    print_table(["mlp", "Result"], rows)
