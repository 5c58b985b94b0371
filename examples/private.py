"""Trains on MNIST with client-level differential privacy, to a target epsilon."""

import keras
import mnist_common
from absl import app, flags

import fedstate as fs

ROUNDS = flags.DEFINE_integer("rounds", 200, "How many rounds to run.")
EPSILON = flags.DEFINE_float("epsilon", 3.0, "The privacy to spend.")

CLIENTS, COHORT, DELTA = 6000, 200, 1e-5


def main(argv: list[str]) -> None:
    (x, y), test = mnist_common.load()
    multiplier = fs.aggregators.noise_multiplier_for(
        EPSILON.value, DELTA, rounds=ROUNDS.value, sampling_rate=COHORT / CLIENTS
    )
    clip = fs.aggregators.adaptive(initial=0.3, target_quantile=0.5)
    server = fs.Server(
        fs.aggregators.private_mean(clip, multiplier, clients_per_round=COHORT),
        fs.optimizers.sgd(1.0, momentum=0.9),
    )
    model = keras.Sequential([keras.Input((784,)), keras.layers.Dense(10)])
    data = fs.FederatedData.from_arrays(x, y, fs.partition.iid(y, CLIENTS))
    sim = fs.Simulation(model, mnist_common.LOSS, data, server=server, metrics=["accuracy"])
    state, _ = sim.run(sim.initialize(), ROUNDS.value)
    print(
        f"noise multiplier {multiplier:.2f}, epsilon {server.epsilon(state, DELTA):.2f} at {DELTA}"
    )
    print(f"test accuracy: {sim.evaluate(state, test)['accuracy']:.3f}")


if __name__ == "__main__":
    app.run(main)
