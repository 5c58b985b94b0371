"""Times fedstate beside its peers and prints the tables: python -m benchmarks [SUITE ...]."""

import logging
import os

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

from absl import app, flags

from benchmarks import aggregation, calls, durability, in_flower, rounds, scale
from benchmarks.workloads import WORKLOADS

_WORKLOADS = flags.DEFINE_list("workloads", list(WORKLOADS), "The rounds to time.")
_PEERS = flags.DEFINE_list("peers", list(rounds.PEERS), "The simulators to install and time.")
_REPEATS = flags.DEFINE_integer("repeats", 2, "How many turns each simulator gets.")
_SPEECHES = flags.DEFINE_string("speeches", None, "tinyshakespeare.txt, for uneven clients.")

SUITES = {
    "rounds": lambda: rounds.run(_WORKLOADS.value, _PEERS.value, _REPEATS.value),
    "rules": aggregation.beside_flower,
    "sizes": aggregation.other_sizes,
    "calls": calls.on_weights,
    "models": calls.on_models,
    "data": calls.on_data,
    "stream": aggregation.stream_and_import,
    "checkpoints": durability.checkpoints,
    "long_run": durability.long_run,
    "scale": lambda: scale.run(_SPEECHES.value),
    "flower": in_flower.run,
    "tff": rounds.inside_tff,
}


def main(arguments: list[str]) -> None:
    logging.disable(logging.WARNING)
    names = arguments[1:] or list(SUITES)
    if not set(names) <= set(SUITES):
        raise app.UsageError(f"the suites are {', '.join(SUITES)}")
    for name in names:
        SUITES[name]()


app.run(main)
