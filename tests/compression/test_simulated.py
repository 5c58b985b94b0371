import keras
import numpy as np
import pytest
from networks import IN_ORDER, clients, fit_each, mlp, posing_as_gpu, simulation
from support import assert_close, assert_identical

import fedstate as fs
from fedstate.compression import decode, quantize, top_k


def delta_of(new, old):
    return [np.asarray(a) - np.asarray(b) for a, b in zip(new, old, strict=True)]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_top_k_equals_real_clients_that_keep_their_remainders(on_gpu):
    model, raw, codec = mlp(), clients([10, 30]), top_k(0.2)
    device = posing_as_gpu() if on_gpu else None
    sim = simulation(model, raw, client=IN_ORDER, compression=codec, device=device)
    state = sim.initialize()
    real, left = fs.Server().initialize(fs.ModelWeights.from_model(model)), {0: None, 1: None}
    for _ in range(2):
        real.model.assign_weights_to(model)
        updates = []
        for client, rows in raw.items():
            delta = delta_of(fit_each(model, {0: rows})[0][0], real.model.trainable)
            delta = [a + b for a, b in zip(delta, left[client] or [0] * 4, strict=True)]
            message = codec.encode(fs.ModelWeights(dict(zip(real.model.names, delta, strict=True))))
            sent = decode(message, dict(zip(real.model.names, delta, strict=True)))
            left[client] = delta_of(delta, [sent[name] for name in real.model.names])
            updates.append(fs.ClientUpdate.from_delta(message, len(rows[1])))
        (real, _), (state, report) = fs.Server().next(real, updates), sim.next(state)
        assert_close(state.model, real.model)
    remainder = state.client_states[1]["remainder"]
    assert_close([remainder[name] for name in real.model.names], left[1])
    assert (report.bytes_up, report.bytes_down) == (2 * len(message), 2 * 4 * 51)


def test_quantising_is_unbiased_and_the_same_under_every_plan():
    model, raw = mlp(), clients([10])
    plain = simulation(model, raw, client=IN_ORDER)
    exact, first = plain.next(plain.initialize())[0], plain.initialize()
    sim = simulation(model, raw, client=IN_ORDER, compression=quantize(2))
    kernels = [sim.varied(seed=s).next(first)[0].model.trainable[0] for s in range(200)]
    delta, deltas = (
        delta_of(exact.model.trainable, first.model.trainable)[0],
        np.subtract(kernels, first.model.trainable[0]),
    )
    assert set(np.round(deltas / abs(delta).max(), 3).ravel()) == {-1, 0, 1}
    assert abs(deltas.mean(0) - delta).max() < 0.15 * abs(delta).max()
    other = simulation(model, raw, client=IN_ORDER, compression=quantize(2), device=posing_as_gpu())
    assert_close(other.next(first)[0].model.trainable[0], kernels[0])


def test_privacy_clips_what_was_decoded_and_hides_the_traffic(tmp_path):
    server = fs.Server(fs.aggregators.private_mean(0.001, 0, 1))
    sim = simulation(mlp(), clients([10]), server=server, compression=quantize(1))
    state, history = sim.run(sim.initialize(), 1, checkpoint_dir=tmp_path)
    moved = np.concatenate(delta_of(state.model.trainable, sim.initialize().model.trainable), None)
    assert np.linalg.norm(moved) == pytest.approx(0.001, 1e-3) and history[0]["bytes_up"] > 0
    assert "bytes_up" not in sim.run(sim.initialize(), 1, checkpoint_dir=tmp_path)[1][0]


def test_a_resume_keeps_the_remainders_and_knows_the_codec(tmp_path):
    model, raw = mlp(), clients([10, 10])
    sim = simulation(model, raw, compression=top_k(0.1), algorithm=fs.algorithms.scaffold())
    sim.run(sim.initialize(), 2, checkpoint_dir=tmp_path)
    resumed, history = sim.run(sim.initialize(), 4, checkpoint_dir=tmp_path)
    assert_identical(resumed, sim.run(sim.initialize(), 4)[0])
    assert history["bytes_down"] == [2 * 2 * 4 * 51] * 4 and history[0]["bytes_up"] > 2 * 4 * 51
    other = simulation(model, raw, compression=top_k(0.2), algorithm=fs.algorithms.scaffold())
    with pytest.raises(ValueError, match="another compression"):
        other.run(other.initialize(), 5, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="exact sum"):
        simulation(model, raw, compression=quantize(), algorithm=fs.algorithms.fed_dyn(0.1))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_steps_too_small_for_bfloat16_add_up_on_clients_and_server(on_gpu):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="bfloat16")
    model, rows = keras.Sequential([keras.Input((1,)), dense]), (np.ones((5, 1)), np.full(5, 9.0))
    client, device = fs.Client(fs.optimizers.sgd(1e-4), 1), posing_as_gpu() if on_gpu else None
    sim = simulation(model, {0: rows, 1: rows}, "mae", client=client, device=device)
    state, _ = sim.run(sim.initialize(), 100)
    assert float(state.model.trainable[0][0, 0]) == pytest.approx(1.05, abs=0.004)
