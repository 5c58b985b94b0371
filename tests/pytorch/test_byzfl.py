"""Rules and attacks against ByzFL's, in float64."""

import importlib
import importlib.util
import sys

import numpy as np
import pytest
import torch
from modules import clients, mlp, simulation
from support import assert_close

import fedstate as fs
from fedstate import aggregators as a

if not (SPEC := importlib.util.find_spec("byzfl")):
    pytest.skip("needs ByzFL", allow_module_level=True)

# Without running its `__init__`, which needs packages for vision and plots.
sys.modules["byzfl"] = importlib.util.module_from_spec(SPEC)
rules, before, attacks = (
    importlib.import_module(f"byzfl.{name}")
    for name in ("aggregators.aggregators", "aggregators.preaggregators", "attacks.attacks")
)

PAIRS = {
    "median": (a.median(), lambda x: rules.Median()(x)),
    "trimmed": (a.trimmed_mean(0.2), lambda x: rules.TrMean(len(x) // 5)(x)),
    "Krum": (a.krum(2), lambda x: rules.Krum(3)(x)),
    "geometric": (a.geometric_median(), lambda x: rules.GeometricMedian(1e-9, 200)(x)),
    "centred": (a.centered_clipping(2.0, 3), lambda x: rules.CenteredClipping(None, 3, 2.0)(x)),
    "NNM": (a.mixed(a.median(), 2), lambda x: rules.Median()(before.NNM(2)(x))),
    "ARC": (a.rank_clipped(a.mean(), 2), lambda x: rules.Average()(before.ARC(2)(x))),
}


@pytest.mark.parametrize("count", [9, 14])
@pytest.mark.parametrize("name", PAIRS)
def test_a_rule_equals_byzfls(name, count):
    rng, (ours, theirs) = np.random.default_rng(count), PAIRS[name]
    updates = rng.normal(size=(count, 30)) * rng.lognormal(size=(count, 1))
    assert_close(fs.aggregate(list(updates), None, ours), theirs(updates), 1e-4)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (fs.attacks.alie([0, 1], z=1.5), attacks.ALittleIsEnough(1.5)),
        (fs.attacks.inner_product([0, 1], 2.0), attacks.InnerProductManipulation(2.0)),
    ],
    ids=["alie", "inner_product"],
)
def test_an_attack_equals_byzfls(ours, theirs):
    seen = []
    server = fs.Server(a.from_function(lambda x, _: seen.append(x.astype(float)) or x[0]))
    sim = simulation(
        mlp(), clients([10] * 8), server=server, attack=ours, plan=fs.Plan(chunk_size=8, workers=1)
    )
    sim.next(sim.initialize())
    assert_close(seen[0][0], theirs(torch.tensor(seen[0][2:])))
