"""One FedAvg round in fedstate and in each peer simulator."""

from __future__ import annotations

import json
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from benchmarks.timing import print_table

ROOT = pathlib.Path(__file__).resolve().parents[1]
# The peers' pins conflict, so each gets an environment, in .peers/ unless this names a folder.
ENVIRONMENTS = pathlib.Path(os.environ.get("FEDSTATE_PEERS", ROOT / ".peers"))
PEERS = {
    "fedjax": ["-m", "pip", "install", "fedjax==0.0.17"],
    "pfl": ["-m", "pip", "install", "torch==2.13.0", "pfl==0.6.0"],
    "tff": ["scripts/install_tff.py", "benchmarks"],
}


def run(workloads: Sequence[str], peers: Sequence[str], repeats: int) -> None:
    """The simulators take turns, and each keeps its best turn: a busy machine only slows."""
    pythons = {"fedstate": sys.executable, **{peer: _installed(peer) for peer in peers}}
    rows = []
    for workload in workloads:
        turns = [{s: _measure(pythons[s], s, workload) for s in pythons} for _ in range(repeats)]
        best = {
            name: min((turn[name] for turn in turns), key=lambda r: r["ms"]) for name in pythons
        }
        for name, found in best.items():
            lead = None if name == "fedstate" else found["ms"] / best["fedstate"]["ms"]
            rows.append([workload, name, found["ms"], lead, found["first_s"], found["peak_mb"]])
    header = ["Workload", "Simulator", "Round, ms", "Our lead", "First round, s", "Peak memory, MB"]
    print_table(header, rows)


def inside_tff() -> None:
    subprocess.run([_installed("tff"), "-m", "benchmarks.in_tff"], cwd=ROOT, check=True)


def _installed(peer: str) -> str:
    python = str(ENVIRONMENTS / peer / "bin" / "python")
    if not (marker := ENVIRONMENTS / peer / "installed").exists():
        for command in ([sys.executable, "-m", "venv", marker.parent], [python, *PEERS[peer]]):
            subprocess.run(list(map(str, command)), cwd=ROOT, check=True, stdout=sys.stderr)
        marker.touch()
    return python


def _measure(python: str, simulator: str, workload: str) -> dict[str, float]:
    command = [python, "-m", "benchmarks.simulators", simulator, workload]
    with tempfile.TemporaryFile("w+") as log:
        failed = subprocess.run(command, cwd=ROOT, stdout=log, stderr=log, check=False).returncode
        log.seek(0)
        lines = log.readlines()
    results = [line for line in lines if line.startswith('{"first_s"')]
    if not results:
        raise RuntimeError(f"{simulator} ended with status {failed}:\n{''.join(lines[-30:])}")
    return json.loads(results[0])
