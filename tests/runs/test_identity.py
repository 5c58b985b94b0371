"""A folder resumes with the same settings, and only with those."""

import argparse
import dataclasses
import functools
import itertools
import logging
import os
import pathlib
import shutil
import sys
import threading
import time

import attrs
import keras
import numpy as np
import pytest
from networks import IN_ORDER, LOGITS, clients, layers, mlp, read_when_sampled, sequential
from support import RELEASED, assert_close, python

import fedstate as fs
from fedstate import aggregators as a
from fedstate.fingerprints import fingerprint

RAW = clients([9, 5, 12])
ONE_HOT = {client: (x, np.eye(3)[y]) for client, (x, y) in RAW.items()}


def make(model=None, loss=LOGITS, raw=RAW, **options):
    data = raw if isinstance(raw, fs.FederatedData) else fs.FederatedData.from_clients(raw)
    return fs.Simulation(model or mlp(), loss, data, **options)


def scaled(deltas, ids, factor):
    return [factor * delta for delta in deltas]


class Scaling(layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self._factor = factor

    def call(self, x):
        return self.helper(x)

    def helper(self, x):
        return x * self._factor


@attrs.frozen(eq=False)
class Shifted(a.Aggregator):
    shift: np.ndarray

    start = add = merge = lambda *_: ()

    def finish(self, context, partial):
        return a.Result([leaf + float(self.shift[1]) for leaf in context.zeros()])


def wired(through_first):
    inputs = keras.Input((4,))
    first = layers.Dense(4)(inputs)
    second = layers.Dense(4)(first)
    joined = layers.Add()([second * 1.0, first if through_first else inputs])
    return keras.Model(inputs, layers.Dense(3)(joined))


def with_constant(factor):
    inputs = keras.Input((4,))
    return keras.Model(inputs, layers.Dense(3)(inputs * factor))


def head(**options):
    return sequential((4,), layers.Dense(3, **options))


# Each gives a simulation's settings, which differ between 0.1 and 0.2.
SETTINGS = {
    "label smoothing": lambda v: {
        "loss": keras.losses.CategoricalCrossentropy(True, label_smoothing=v),
        "raw": ONE_HOT,
    },
    "loss closure": lambda v: {"loss": lambda y, logits: v * LOGITS(y, logits)},
    "regulariser": lambda v: {"model": head(kernel_regularizer=keras.regularizers.L2(v))},
    "constraint": lambda v: {"model": head(kernel_constraint=keras.constraints.MaxNorm(v))},
    "activation": lambda v: {"model": head(activation=lambda x: v * x)},
    "layer setting": lambda v: {"model": mlp(layers.BatchNormalization(momentum=v))},
    "own layer": lambda v: {"model": mlp(Scaling(v))},
    "lambda layer": lambda v: {"model": mlp(layers.Lambda(lambda x: x * v))},
    "constant": lambda v: {"model": with_constant(v)},
    "wiring": lambda v: {"model": wired(v == 0.1)},
    "transform": lambda v: {"transform_updates": lambda deltas, ids: scaled(deltas, ids, v)},
    "partial": lambda v: {"transform_updates": functools.partial(scaled, factor=v)},
    "client weights": lambda v: {"client_weights": lambda client, rows: rows**v},
    "client rate": lambda v: {"client": fs.Client(fs.optimizers.sgd(lambda _, rate=v: rate))},
    "server rate": lambda v: {"server": fs.Server(optimizer=fs.optimizers.sgd(lambda _: v))},
    "rule": lambda v: {"server": fs.Server(a.from_function(lambda x, w: v * x[0]))},
    "rule with an array": lambda v: {"server": fs.Server(Shifted(np.array([0, v])))},
    "rows read when sampled": lambda v: {
        "raw": read_when_sampled({**RAW, 1: (RAW[1][0] * v, RAW[1][1])})
    },
    "ids": lambda v: {"raw": {f"{client}{v}": rows for client, rows in RAW.items()}},
}


def open_folder(sim, folder):
    """Saves round 1 without training, or else resumes from it."""
    state = attrs.evolve(sim.initialize(), round_num=1)
    return sim.run(state, 1, checkpoint_dir=folder)


@pytest.mark.parametrize("name", SETTINGS)
def test_other_values_are_refused_and_the_same_resume(name, tmp_path):
    for _ in range(2):
        open_folder(make(**SETTINGS[name](0.1)), tmp_path)
    with pytest.raises(ValueError, match="come from another"):
        open_folder(make(**SETTINGS[name](0.2)), tmp_path)


def test_the_same_values_resume_in_another_process_after_training(tmp_path):
    names = ["loss closure", "own layer", "partial", "client weights", "rule with an array"]
    code = """
        import sys, test_identity as t
        for name in t.SETTINGS:
            t.open_folder(t.make(**t.SETTINGS[name](0.1)), f"{sys.argv[1]}/{name}")
        sim = t.make(**t.together(sys.argv[2:]))
        print(sim.run(sim.initialize(), 3, checkpoint_dir=sys.argv[1])[1]["round"])
    """
    for name, settings in SETTINGS.items():
        open_folder(make(**settings(0.1)), tmp_path / name)
    settings = together(names)
    for rounds in (1, 2):
        sim = make(**settings)
        state, _ = sim.run(sim.initialize(), rounds, checkpoint_dir=tmp_path)
        # Use by Keras itself changes no setting.
        state.model.assign_weights_to(settings["model"])
        settings["model"].compile("sgd", LOGITS)
        settings["model"].fit(*RAW[0], verbose=0)
    here = pathlib.Path(__file__).parent
    paths = os.pathsep.join([str(here), str(here.parent), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths, "PYTHONHASHSEED": "7"}
    assert python(code, tmp_path, *names, env=environment) == "[1, 2, 3]\n"


def together(names):
    return {key: value for name in names for key, value in SETTINGS[name](0.1).items()}


def test_what_a_run_itself_changes_is_no_setting_but_what_the_user_changes_is(tmp_path):
    seen, options = [], {"factor": 1.0}

    def transform(deltas, ids):
        seen.append(ids)
        return scaled(deltas, ids, options["factor"])

    sim = make(transform_updates=transform)
    for rounds in (1, 2, 3):
        assert len(sim.run(sim.initialize(), rounds, checkpoint_dir=tmp_path)[1]) == rounds
    options["factor"] = 2.0
    with pytest.raises(ValueError, match=r"another transform_updates .*options\['factor'\]"):
        sim.run(sim.initialize(), 4, checkpoint_dir=tmp_path)


def test_rows_that_differ_at_every_reading_resume_by_their_sizes(tmp_path):
    noise = itertools.count()
    data = fs.FederatedData.from_function({0: 9}, lambda _: (RAW[0][0] + next(noise), RAW[0][1]))
    for _ in range(2):
        assert open_folder(make(raw=data), tmp_path)[0].round_num == 1


def test_another_version_of_python_resumes_by_the_outline(tmp_path, monkeypatch, caplog):
    open_folder(make(**SETTINGS["transform"](0.1)), tmp_path)
    monkeypatch.setattr(fingerprint, "_PYTHON", "4.0")
    monkeypatch.setattr(fingerprint.bytecode, "steps", lambda code: ["other instructions"])
    open_folder(make(**SETTINGS["transform"](0.1)), tmp_path)
    assert "another version of Python" in caplog.text
    with pytest.raises(ValueError, match="another transform_updates"):
        open_folder(make(**SETTINGS["partial"](0.1)), tmp_path)


def released_run(**options):
    """The settings of tests/released/run-0.2.0, which has three rounds."""
    server = fs.Server(a.clipped(a.krum(0, 2), a.adaptive(0.1, 0.5)), fs.optimizers.adam(0.01))
    model = sequential((4,), layers.Dense(3, kernel_initializer="zeros"))
    settings = {"client": IN_ORDER, "server": server, "metrics": ["accuracy"]}
    return make(model, **settings, **SETTINGS["transform"](0.5), **options)


def test_a_run_folder_of_0_2_0_resumes_whole_and_still_refuses_another_run(tmp_path):
    shutil.copytree(RELEASED / "run-0.2.0", tmp_path, dirs_exist_ok=True)
    with pytest.raises(ValueError, match="another seed"):
        open_folder(released_run(seed=1), tmp_path)
    sim = released_run()
    expected = sim.run(sim.initialize(), 20, eval_data=RAW[0])
    # Rounds that are already there must not be trained again.
    start = fs.state_with_new_model_weights(sim.initialize(), expected[0].model.trainable, [])
    for rounds in (4, 20, 20):
        state, history = sim.run(start, rounds, eval_data=RAW[0], checkpoint_dir=tmp_path)
    assert_close(state, expected[0], 1e-4)
    assert set(history.columns()) == set(expected[1].columns())
    assert history["selected"] == expected[1]["selected"]
    assert history["val_loss"] == pytest.approx(expected[1]["val_loss"], abs=1e-4)


def digest(value):
    return fingerprint.Fingerprint().of(value)


def defined(source, **names):
    exec(source, names := {"__name__": "__main__", **names})
    return names["f"]


@dataclasses.dataclass
class Decay:
    rate: float

    def __call__(self, round_num):
        return self.rate**round_num


@pytest.mark.parametrize(
    "make",
    [
        lambda v: defined(f"f = lambda: {v}"),
        lambda v: defined("f = lambda: [SCALE for _ in 'a']", SCALE=v),
        lambda v: defined("def g(): return SCALE\ndef f(): return f() + g()", SCALE=v),
        lambda v: defined(f"f = lambda x: x {'+' if v == 1 else '-'} 1"),
        lambda v: defined("f = lambda: args.lr", args=argparse.Namespace(lr=v)),
        lambda v: functools.cache(lambda: v),
        lambda v: {"a", "b", v},
        lambda v: np.arange(5000) == 2000 + v,
        lambda v: np.random.default_rng(v).normal,
        lambda v: pathlib.PurePath(f"file-{v}"),
        lambda v: {0: v}.get,
        lambda v: keras.optimizers.schedules.ExponentialDecay(0.1, v, 0.5),
        lambda v: keras.ops.ones(v) if hasattr(keras, "ops") else keras.backend.ones(v),
        Decay,
        lambda v: Decay(v).__call__,
    ],
)
def test_a_fingerprint_follows_the_values(make):
    assert digest(make(1)) == digest(make(1)) != digest(make(2))


@pytest.mark.parametrize(
    "make",
    [
        lambda v: defined("\n" * v + f"def f():\n  '''{v}'''\n  return 'x'  # {v}"),
        lambda v: defined("f = lambda: args.lr", args=argparse.Namespace(lr=1, rounds=v)),
        lambda v: defined("f = lambda: config['lr']", config={"lr": 1, "started": time.time()}),
        lambda v: defined("f = lambda: rng.normal()", rng=np.random.default_rng()),
        lambda v: defined("f = lambda: np.random.normal()", np=np),
        lambda v: defined("f = lambda: log.info(out)", log=logging.getLogger("a"), out=sys.stdout),
        lambda v: defined("f = lambda: done.set()", done=threading.Event()),
    ],
)
def test_a_fingerprint_ignores_what_cannot_change_a_result(make):
    assert digest(make(1)) == digest(make(2))
