import re

import numpy as np
import pytest
from networks import clients, layers, mlp, simulation
from oracles import pld_epsilon
from support import logged

import fedstate as fs
from fedstate import aggregators as a

RAW = clients([23, 15, 40])


def deltas_of(raw, seed=None):
    """Each client's first delta, in two rounds from one state."""
    seen = []

    def look(deltas, ids):
        seen.append(dict(zip(ids, deltas[0].tolist(), strict=True)))
        return deltas

    server = fs.Server(a.private_mean(1, 0, 2, seed))
    sim = simulation(mlp(layers.Dropout(0.5)), raw, server=server, transform_updates=look)
    for _ in range(2):
        sim.next(sim.initialize(), clients=[*raw])
    return seen


def test_row_order_and_dropout_are_secret():
    first, again = deltas_of(RAW)
    assert all(first[client] != again[client] for client in RAW)


def test_one_clients_presence_does_not_steer_anothers_delta():
    (everyone, again), (fewer, _) = deltas_of(RAW, 7), deltas_of({i: RAW[i] for i in (1, 2)}, 7)
    assert everyone == again
    np.testing.assert_allclose([fewer[1], fewer[2]], [everyone[1], everyone[2]], atol=1e-6)


def test_two_numbers_of_clients_a_round_are_refused():
    with pytest.raises(ValueError, match=r"clients_per_round=3, .* clients_per_round=1,"):
        simulation(mlp(), RAW, server=fs.Server(a.private_mean(1, 1, 1)), clients_per_round=3)


@pytest.fixture(scope="module")
def sim():
    return simulation(mlp(), RAW, server=fs.Server(a.private_mean(1, 2, 1.5)), metrics="accuracy")


def test_the_ledger_has_the_exact_rate_and_the_cost_of_a_fixed_size(sim):
    state, _ = sim.next(sim.next(sim.initialize())[0], clients=[0], fixed_size=True)
    assert sim.server.epsilon(state, 1e-5) == pld_epsilon((1, 1, 1), (2, 0.5, 1))


@pytest.mark.parametrize("is_public", [False, True])
def test_bar_logs_and_files_have_only_what_the_guarantee_covers(sim, tmp_path, capsys, is_public):
    options = {"checkpoint_dir": tmp_path / "state", "log_dir": tmp_path / "logs", "delta": 1e-5}
    options |= {"eval_data": RAW[0], "progress": True} | (
        {"eval_is_public": True} if is_public else {}
    )
    _, history = sim.run(sim.initialize(), 12, **options)
    assert any(history["loss"]) and all(history["val_loss"])
    shown = capsys.readouterr().err
    assert "epsilon=" in shown and " loss=" not in shown and ("val_" in shown) == is_public
    public = {"clip_norm", "noise_stddev", "epsilon"}
    public |= {"val_loss", "val_accuracy"} if is_public else set()
    assert set(logged(tmp_path / "logs")) == public
    assert set(sim.run(sim.initialize(), 12, **options)[1][0]) == public | {"round", "skipped"}
    assert set(logged(tmp_path / "logs")) == public


def test_a_rounds_file_holds_nothing_of_the_clients_states(tmp_path):
    server, files = fs.Server(fs.aggregators.private_mean(1e-30, 0, 2, seed=0)), []
    for folder, sizes in (("a", [5, 9]), ("b", [3, 3])):
        sim = simulation(mlp(), clients(sizes), server=server, personal="dense_1")
        state, _ = sim.run(sim.initialize(), 1, checkpoint_dir=tmp_path / folder)
        content = fs.checkpoint.Manager(tmp_path / folder).path(1).read_bytes()
        assert state.client_states[0]["personal"]["dense_1/bias"].tobytes() not in content
        header = content[: 8 + int.from_bytes(content[:8], "little")]
        # All but the file's checksum, and the random name and salted checksum of the index.
        files.append(re.sub(rb"index-[^}]*", b"", header[69:]))
    assert files[0] == files[1]
