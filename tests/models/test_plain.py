"""Plain JAX functions, Flax modules and a user's own `Model`, against the float64 oracle."""

import numpy as np
import pytest
from algorithm_oracle import SHAPES, Oracle, flat
from support import FRAMEWORKS, assert_close

import fedstate as fs

if "jax" not in FRAMEWORKS:
    pytest.skip("needs JAX", allow_module_level=True)

import jax
import jax.numpy as jnp

CLIENT = fs.Client(fs.optimizers.sgd(0.1), 10, 2, False)
RNG = np.random.default_rng(0)
RAW = {i: (RNG.normal(size=(n, 4)), RNG.integers(3, size=n)) for i, n in enumerate([23, 10, 7])}
DATA = fs.FederatedData.from_clients(RAW)
FIRST = {name: RNG.normal(size=shape).astype("f4") for name, shape in SHAPES.items()}


def apply(params, x, key):
    hidden = jnp.tanh(x @ params["dense/kernel"] + params["dense/bias"])
    return hidden @ params["dense_1/kernel"] + params["dense_1/bias"]


def cross_entropy(scores, y):
    return -jnp.take_along_axis(jax.nn.log_softmax(scores), y[:, None], 1)[:, 0]


def expected(name="fed_avg", first=FIRST):
    oracle = Oracle(name, first, RAW)
    oracle.next(list(RAW))
    oracle.next(list(RAW))
    return oracle.x


@pytest.mark.parametrize("loss", [cross_entropy, lambda *x: cross_entropy(*x).mean()])
@pytest.mark.parametrize("name", ["fed_avg", "scaffold"])
def test_a_function_trains_as_the_oracle(name, loss):
    model, algorithm = fs.models.from_jax(apply, FIRST), getattr(fs.algorithms, name)()
    sim = fs.Simulation(model, loss, DATA, client=CLIENT, algorithm=algorithm, metrics="accuracy")
    state = sim.run(sim.initialize(), 2)[0]
    params, (x, y) = model.params_of(state.model), RAW[0]
    assert_close(flat(params), expected(name), 1e-4)
    right = (apply(params, x, None).argmax(1) == y).mean()
    assert sim.evaluate(state, (x, y))["accuracy"] == pytest.approx(right)


def test_a_flax_module_trains_with_dropout_and_resumes(tmp_path):
    nn = pytest.importorskip("flax.linen")

    class Network(nn.Module):
        share: float

        @nn.compact
        def __call__(self, x, key):
            x = nn.Dropout(self.share, deterministic=key is None)(x, rng=key)
            return nn.Dense(3, name="dense_1")(jnp.tanh(nn.Dense(6, name="dense")(x)))

    def run(share, rounds, **options):
        network = Network(share)
        model = fs.models.from_jax(network.apply, network.init(jax.random.key(0), RAW[0][0], None))
        sim = fs.Simulation(model, cross_entropy, DATA, client=CLIENT)
        weights = sim.run(sim.initialize(), rounds, **options)[0].model
        return {name: weights[f"params/{name}"] for name in SHAPES}

    assert_close(flat(run(0.0, 2)), expected(first=run(0.0, 0)), 1e-4)
    run(0.5, 1, checkpoint_dir=tmp_path)
    assert_close(run(0.5, 2, checkpoint_dir=tmp_path), dropped := run(0.5, 2))
    assert np.abs(flat(dropped) - flat(run(0.0, 2))).max() > 0.01
    with pytest.raises(ValueError, match="another model"):
        run(0.2, 3, checkpoint_dir=tmp_path)


def test_a_model_of_ones_own_needs_two_methods():
    class Own(fs.models.Model):
        def evaluate(self, trainable, non_trainable, totals, batch):
            scores = apply(dict(zip(SHAPES, trainable, strict=True)), batch.examples.x, None)
            loss = cross_entropy(scores, batch.examples.y).mean()
            return fs.models.Step(loss, trainable, non_trainable, totals)

        def gradients(self, trainable, *rest, **_):
            step = self.evaluate(trainable, *rest[:3])
            return jax.grad(lambda own: self.evaluate(own, *rest[:3]).loss)(trainable), step

    model = Own("jax", fs.ModelWeights(list(FIRST.values()), []))
    sim = fs.Simulation(model, None, DATA, client=CLIENT)
    trained = sim.run(sim.initialize(), 2)[0].model.trainable
    assert_close(np.concatenate(trained, None), expected(), 1e-4)
