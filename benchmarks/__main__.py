"""Times fedstate beside its peers and prints the tables: python -m benchmarks [SUITE ...]."""

import importlib
import logging
import os
from collections.abc import Callable
from typing import Any

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

from absl import app, flags

from benchmarks.rounds import PEERS
from benchmarks.workloads import WORKLOADS

_WORKLOADS = flags.DEFINE_list("workloads", None, "The rounds to time or survey; by default all.")
_PEERS = flags.DEFINE_list("peers", list(PEERS), "The simulators to time.")
_REPEATS = flags.DEFINE_integer("repeats", 2, "How many turns each simulator gets.")
_SPEECHES = flags.DEFINE_string("speeches", None, "tinyshakespeare.txt, for uneven clients.")
_JSON = flags.DEFINE_bool("json", False, "The survey prints JSON lines instead of a table.")
_UPDATES = flags.DEFINE_enum(
    "updates", "resnet", ["resnet", "small"], "What the survey's rules get; small compiles faster."
)
_DEVICE = flags.DEFINE_enum(
    "device", None, ["gpu", "tpu", "cpu"], "For `accelerator`; on a CPU it runs at a small size."
)


def _module(name: str) -> Any:
    """Imported only when it runs, since each suite needs other packages."""
    return importlib.import_module(f"benchmarks.{name}")


def _chosen(known: list[str]) -> list[str]:
    if unknown := set(_WORKLOADS.value or ()) - set(known):
        raise app.UsageError(f"there is no workload {min(unknown)}; there are {', '.join(known)}")
    return _WORKLOADS.value or known


def _survey() -> None:
    suite = _module("survey.suite")
    suite.run(_chosen(suite.NAMES), _UPDATES.value, _JSON.value)


def _accelerator() -> None:
    workloads = _WORKLOADS.value and _chosen([*WORKLOADS])
    _module("accelerator.suite").run(_DEVICE.value, workloads, _PEERS.value)


ON_A_CPU: dict[str, Callable[[], None]] = {
    "rounds": lambda: _module("rounds").run(_chosen([*WORKLOADS]), _PEERS.value, _REPEATS.value),
    "first": lambda: _module("rounds").first_rounds(_chosen([*WORKLOADS])),
    "algorithms": lambda: _module("algorithms").beside_fed_avg(
        _chosen([*WORKLOADS]) if _WORKLOADS.value else ["mlp"], _PEERS.value
    ),
    "client_states": lambda: _module("algorithms").at_scale(),
    "rules": lambda: _module("aggregation").beside_peers(),
    "crowds": lambda: _module("aggregation").crowds(),
    "first_calls": lambda: _module("aggregation").first_calls(),
    "sizes": lambda: _module("aggregation").other_sizes(),
    "calls": lambda: _module("calls").on_weights(),
    "models": lambda: _module("calls").on_models(),
    "data": lambda: _module("calls").on_data(),
    "files": lambda: _module("files").run(),
    "stream": lambda: _module("aggregation").stream_and_import(),
    "deployment": lambda: _module("deployment").run(),
    "checkpoints": lambda: _module("durability").checkpoints(),
    "long_run": lambda: _module("durability").long_run(),
    "scale": lambda: _module("scale").run(_SPEECHES.value),
    "uneven": lambda: _module("scale").uneven(),
    "flower": lambda: _module("in_flower").run(),
    "tff": lambda: _module("rounds").inside_tff(),
}
SUITES = ON_A_CPU | {
    "pytorch": lambda: _module("rounds").on_pytorch(_chosen([*WORKLOADS]), _REPEATS.value),
    "tensors": lambda: _module("calls").on_tensors(),
    "survey": _survey,
    "accelerator": _accelerator,
}


def main(arguments: list[str]) -> None:
    logging.disable(logging.WARNING)
    names = arguments[1:] or list(ON_A_CPU)
    if not set(names) <= set(SUITES):
        raise app.UsageError(f"the suites are {', '.join(SUITES)}")
    for name in names:
        SUITES[name]()


app.run(main)
