"""One FedAvg round in fedstate and in each peer simulator."""

from __future__ import annotations

import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from benchmarks.timing import ROOT, print_table, results_of

# The peers' pins conflict, so each gets an environment, in .peers/ unless this names a folder.
ENVIRONMENTS = pathlib.Path(os.environ.get("FEDSTATE_PEERS", ROOT / ".peers"))
PEERS = {
    "fedjax": ["-m", "pip", "install", "fedjax==0.0.17"],
    "pfl": ["-m", "pip", "install", "torch", "pfl==0.6.0"],
    "tff": ["scripts/install_tff.py", "benchmarks"],
}
_ROBUST_PEERS = ["-m", "pip", "install", "byzfl==0.0.11", "byzpy==0.1.4", "qora-fl==0.4.0"]


def run(workloads: Sequence[str], peers: Sequence[str], repeats: int) -> None:
    pythons = {"fedstate": sys.executable, **{peer: installed(peer) for peer in peers}}
    if "pfl" in pythons:
        pythons["pfl_compiled"] = pythons["pfl"]
    _compare(pythons, workloads, repeats)


def _compare(pythons: dict[str, str], workloads: Sequence[str], repeats: int) -> None:
    """The simulators take turns, and each keeps its best: a busy machine only slows."""
    rows = []
    for workload in workloads:
        names = [name for name in pythons if can_run(name, workload)]
        turns = [{s: measure(pythons[s], s, workload) for s in names} for _ in range(repeats)]
        best = {name: min((turn[name] for turn in turns), key=lambda r: r["ms"]) for name in names}
        for name, found in best.items():
            lead = None if name == names[0] else found["ms"] / best[names[0]]["ms"]
            rows.append([workload, name, found["ms"], lead, found["first_s"], found["peak_mb"]])
    header = ["Workload", "Simulator", "Round, ms", "Our lead", "First round, s", "Peak memory, MB"]
    print_table(header, rows)


def on_pytorch(workloads: Sequence[str], repeats: int) -> None:
    """On the modules that pfl gets. This environment needs PyTorch."""
    pythons = {
        "fedstate_torch": sys.executable,
        "pfl": (pfl := installed("pfl")),
        "pfl_compiled": pfl,
    }
    _compare(pythons, workloads, repeats)


def first_rounds(workloads: Sequence[str]) -> None:
    """Beside a first `fit` of as many steps, and again in a process that finds the cache filled."""
    rows = []
    for workload in workloads:
        fit = measure(sys.executable, "fit", workload, "first")["first_s"]
        with tempfile.TemporaryDirectory() as cache:
            first, second = (
                measure(sys.executable, "fedstate", workload, "first", cache)["first_s"]
                for _ in "ab"
            )
        rows.append([workload, fit, first, first / fit, second, second / fit])
    print_table(
        ["Workload", "First fit, s", "First round, s", "Ratio", "In a second process, s", "Ratio"],
        rows,
    )


def can_run(simulator: str, workload: str) -> bool:
    """FedJAX's averaging has no frozen weights, and TFF's Keras no LoRA."""
    return workload != "lora" or simulator not in ("fedjax", "tff")


def inside_tff() -> None:
    subprocess.run([installed("tff"), "-m", "benchmarks.in_tff"], cwd=ROOT, check=True)


def python_of(peer: str) -> str | None:
    """That of the peer's own environment, if there is one."""
    is_installed = (ENVIRONMENTS / peer / "installed").exists()
    return str(ENVIRONMENTS / peer / "bin" / "python") if is_installed else None


def installed(peer: str) -> str:
    folder = ENVIRONMENTS / peer
    python = str(folder / "bin" / "python")
    if not python_of(peer):
        install = _ROBUST_PEERS if peer == "robust" else PEERS[peer]
        base = sys.executable if peer == "fedjax" else "python3.11"  # The others need it.
        for command in ([base, "-m", "venv", str(folder)], [python, *install]):
            subprocess.run(command, cwd=ROOT, check=True, stdout=sys.stderr)
        (folder / "installed").touch()
    return python


def measure(
    python: str, simulator: str, workload: str, size: str = "full", cache: str | None = None
) -> dict[str, float]:
    """With nothing compiled beforehand, unless it is in the folder `cache`."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"XDG_CACHE_HOME": cache or empty}
        if cache:
            environment["TF_XLA_FLAGS"] = f"--tf_xla_persistent_cache_directory={cache}"
        command = [python, "-m", "benchmarks.simulators", simulator, workload, size]
        results, status, log = results_of(command, environment)
    if not results:
        raise RuntimeError(f"{simulator} ended with status {status}:\n{log}")
    return results[0]
