"""Surveys each workload's round, the private round and each aggregation rule."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any

# Before JAX and Keras are imported. JAX then loads its CUDA compiler, and looks for no card.
os.environ.update(KERAS_BACKEND="jax", JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import numpy as np

import fedstate as fs
from benchmarks.aggregation import RULES
from benchmarks.simulators.with_fedstate import simulation
from benchmarks.survey.h100 import H100, Survey
from benchmarks.timing import print_table
from benchmarks.workloads import (
    POPULATION,
    WORKLOADS,
    dense_shapes,
    random_updates,
    resnet18_shapes,
)
from fedstate.server.channels import Channel, ChannelState, Contributions, ServerInputs
from fedstate.server.driver import Driver
from fedstate.server.fold import Fold
from fedstate.server.layout import TRAINABLE
from fedstate.state.validation import Template

NAMES = [*WORKLOADS, "private", "scaffold", "uneven", *RULES]
_UPDATES = 32
_SHAPES = {"resnet": resnet18_shapes(), "small": dense_shapes(2, 300)}


def run(names: Sequence[str], updates: str, as_json: bool) -> None:
    rows = []
    for name in names:
        found = _of_rule(name, _SHAPES[updates]) if name in RULES else _of_round(name)
        rows.append([name, *(f"{x:,}" for x in found)])
        if as_json:
            print(json.dumps({"workload": name, **found._asdict()}), flush=True)
    if not as_json:
        header = ["Compile, s", "Peak memory, MB", "Launches", "Moved, MB", "Host checks"]
        print_table(["Workload", *header], rows)


def _of_round(name: str) -> Survey:
    """One `sim.next` under the default plan. The names that are no workloads vary the mlp's."""
    workload, card = WORKLOADS.get(name, WORKLOADS["mlp"]), H100()
    # The seed makes the Poisson sample, and so the number of chunks, the same every time.
    private = fs.aggregators.private_mean(1.0, 1.0, workload.cohort, seed=0)
    options: dict[str, Any] = {
        "private": {"server": fs.Server(private)},
        "scaffold": {"algorithm": fs.algorithms.scaffold()},
        "uneven": {"sizes": np.random.default_rng(0).lognormal(4, 1, POPULATION).astype(int) + 1},
    }
    sim = simulation(workload, device=card, **options.get(name, {}))
    sim.next(sim.initialize())
    return card.survey(open_trips=workload.steps)


def _of_rule(name: str, shapes: Sequence[tuple[int, ...]]) -> Survey:
    """The call that `fs.aggregate` makes for 32 stacked updates on an accelerator."""
    card, rule = H100(), RULES[name]
    leaves = [np.broadcast_to(np.float32(0), shape) for shape in shapes]
    specs = Template(leaves).specs
    fold = Fold(card, [Channel(TRAINABLE, specs, rule)])
    keys = rule.private_rule.draw_keys(len(leaves), 0) if rule.private_rule else None
    stacked = [np.broadcast_to(leaf, (_UPDATES, *leaf.shape)) for leaf in leaves]
    driver = Driver(
        fold, ServerInputs({TRAINABLE: ChannelState(None, rule.initialize_for(specs))}, keys)
    )
    driver.hold(
        Contributions({TRAINABLE: stacked}, np.ones(_UPDATES), np.arange(_UPDATES, dtype="i4"))
    )
    driver.close()
    return card.survey(open_trips=_turns_of(rule))


def _turns_of(rule: fs.aggregators.Aggregator) -> int:
    """Weiszfeld's iterations or Bulyan's picks, as the rule reports them on small updates."""
    server, updates = fs.Server(rule), random_updates([(1000,)], _UPDATES)
    sent = [fs.ClientUpdate(fs.ModelWeights(update), 1) for update in updates]
    measured = server.next(server.initialize(sent[0].model), sent)[1].measurements
    return measured.get("iterations") or len(measured.get("selected", ()))
