"""The mean against the robust rules on MNIST, with a fifth of the clients hostile."""

import matplotlib.pyplot as plt
import mnist_common
import numpy as np
from absl import app, flags

import fedstate as fs

ROUNDS = flags.DEFINE_integer("rounds", 30, "How many rounds each rule gets.")
PLOT = flags.DEFINE_string("plot", "attack.png", "Where the plot goes.")

# A cohort of 31 has 6 attackers on average; Bulyan can allow for 7 at most.
COHORT = 31
RULES = {
    "mean": fs.aggregators.mean(),
    "median": fs.aggregators.median(),
    "trimmed mean": fs.aggregators.trimmed_mean(0.35),
    "Multi-Krum": fs.aggregators.krum(num_byzantine=12, num_selected=15),
    "Bulyan": fs.aggregators.bulyan(num_byzantine=7),
    "geometric median": fs.aggregators.geometric_median(),
}


def reverse_and_boost(deltas: list[np.ndarray], ids: list[int]) -> list[np.ndarray]:
    hostile = np.array(ids) % 5 == 0
    for delta in deltas:
        delta[hostile] *= -5
    return deltas


def main(argv: list[str]) -> None:
    (x, y), test = mnist_common.load()
    data = fs.FederatedData.from_arrays(x, y, fs.partition.iid(y, num_clients=200))
    model = mnist_common.two_layer_network()
    for name, rule in RULES.items():
        sim = fs.Simulation(
            model,
            mnist_common.LOSS,
            data,
            server=fs.Server(rule),
            clients_per_round=COHORT,
            metrics=["accuracy"],
            transform_updates=reverse_and_boost,
        )
        _, history = sim.run(sim.initialize(), ROUNDS.value, eval_data=test)
        print(f"{name}: test accuracy: {history[-1]['val_accuracy']:.3f}")
        plt.plot(history["round"], history["val_accuracy"], label=name)
    plt.gca().set(xlabel="round", ylabel="test accuracy", title="A fifth send -5 times their delta")
    plt.legend()
    plt.savefig(PLOT.value)


if __name__ == "__main__":
    app.run(main)
