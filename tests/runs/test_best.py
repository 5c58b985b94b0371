"""The best round, and patience, across stops and resumes."""

import io

import numpy as np
import pytest
from networks import linear, simulation
from support import assert_close, assert_identical

import fedstate as fs

# The weight goes 1 - 0.8^round of the way to 1, and is nearest to the target in round 4.
TARGET = np.ones((1, 1)), np.array([0.6])
WATCHING = {"eval_data": TARGET, "monitor": "val_loss"}


@pytest.fixture(scope="module")
def sim():
    return simulation(linear(), {0: (np.ones((1, 1)), np.ones(1))}, "mse")


@pytest.mark.parametrize("every, best, last", [(1, 4, 7), (2, 4, 8), (5, 5, 10)])
def test_patience_ends_the_run_and_the_best_state_stays(sim, every, best, last):
    state, history = sim.run(sim.initialize(), 50, eval_every=every, patience=3, **WATCHING)
    assert (history.best.round_num, state.round_num) == (best, last)
    assert_close(history.best.model, [np.full((1, 1), 1 - 0.8**best)])


@pytest.mark.parametrize("stop", [2, 4, 6, 9])
@pytest.mark.parametrize("every", [1, 3])
def test_the_best_round_survives_resumes_and_pruning(sim, tmp_path, stop, every):
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": every, "keep_checkpoints": 1}
    expected = sim.run(sim.initialize(), 50, patience=6, **WATCHING)[1]
    for rounds in (stop, 50, 50):
        history = sim.run(sim.initialize(), rounds, patience=6, **WATCHING, **options)[1]
    assert history == expected and len(history) == 10
    assert_identical(history.best, expected.best)
    with pytest.raises(AttributeError, match="no best round"):
        _ = sim.run(sim.initialize(), 12, **options)[1].best
    assert fs.checkpoint.Manager(tmp_path).rounds() == [4, 12]


def test_a_damaged_best_round_gives_way_to_the_next(sim, tmp_path, caplog):
    sim.run(sim.initialize(), 7, checkpoint_dir=tmp_path, **WATCHING)
    fs.checkpoint.Manager(tmp_path).path(4).write_bytes(b"")
    history = sim.run(sim.initialize(), 8, checkpoint_dir=tmp_path, **WATCHING)[1]
    assert history.best.round_num == 5 and "best round, 4" in caplog.text


def test_the_direction_comes_from_the_name_or_the_mode(sim):
    assert sim.run(sim.initialize(), 3, monitor="loss")[1].best.round_num == 3
    assert sim.run(sim.initialize(), 3, monitor="loss", mode="max")[1].best.round_num == 1
    for options, message in (
        ({"monitor": "margin"}, "mode='min' or 'max'"),
        ({"patience": 2}, "needs eval_data"),
        ({"monitor": "val_auc", "eval_data": TARGET}, r"numbers are \['loss', 'val_loss'\]"),
    ):
        with pytest.raises(ValueError, match=message):
            sim.run(sim.initialize(), 3, **options)


def test_a_private_run_monitors_only_public_scores():
    server = fs.Server(fs.aggregators.private_mean(1.0, 0.1, 1))
    sim = simulation(linear(), {0: TARGET}, "mse", server=server)
    with pytest.raises(ValueError, match="reveal exact scores"):
        sim.run(sim.initialize(), 2, **WATCHING)


def test_the_best_round_has_spent_the_privacy_of_all_that_it_was_chosen_from():
    server = fs.Server(fs.aggregators.private_mean(0.01, 1.0, 1))
    sim = simulation(linear(), {0: TARGET}, "mse", server=server)
    # In one of the two directions, the best round is all but surely an early one.
    for mode in ("min", "max"):
        options = {"eval_data": TARGET, "monitor": "val_loss", "mode": mode}
        state, history = sim.run(sim.initialize(), 9, eval_is_public=True, **options)
        assert server.epsilon(history.best, 1e-5) == server.epsilon(state, 1e-5)


def test_several_histories_share_their_panels(sim):
    runs = {name: sim.run(sim.initialize(), 2, eval_data=TARGET)[1] for name in ("_a", "$b^$")}
    (axis,) = (figure := fs.plot(runs)).axes
    figure.savefig(io.BytesIO())
    labels = [text.get_text() for text in axis.get_legend().get_texts()]
    assert labels == ["_a loss", "_a val_loss", "$b^$ loss", "$b^$ val_loss"]
    assert list(axis.lines[3].get_ydata()) == runs["$b^$"]["val_loss"]
