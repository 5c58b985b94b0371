"""Rounds to 97% on MNIST beside McMahan et al. 2017: the 2NN, C = 0.1, B = 10, E = 1."""

from typing import Any

import matplotlib.pyplot as plt
import mnist_common
from absl import app, flags

import fedstate as fs

RATES = flags.DEFINE_list("rates", "0.046,0.1,0.215", "The clients' rates to try, as they tuned.")
ROUNDS = flags.DEFINE_integer("rounds", 1000, "The most rounds for each rate.")
PLOT = flags.DEFINE_string("plot", "mcmahan.png", "Where the plot goes.")

TARGET = 0.97
SPLITS: dict[str, Any] = {
    "IID": (fs.partition.iid, 87),
    "two label shards": (fs.partition.shards, 664),
}


def main(argv: list[str]) -> None:
    (x, y), test = mnist_common.load()
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="constrained")
    for axis, (name, (split, paper)) in zip(axes, SPLITS.items(), strict=True):
        sim = fs.Simulation(
            mnist_common.two_layer_network(),
            mnist_common.LOSS,
            fs.FederatedData.from_arrays(x, y, split(y, num_clients=100)),
            clients_per_round=10,
            metrics=["accuracy"],
        )
        for rate in map(float, RATES.value):
            _, history = sim.varied(client_learning_rate=rate).run(
                sim.initialize(),
                ROUNDS.value,
                eval_data=test,
                on_round=lambda _, report: report.evaluation["accuracy"] >= TARGET,
            )
            reached = len(history) if history[-1]["val_accuracy"] >= TARGET else "not reached"
            print(f"{name}, rate {rate}: rounds to 97%: {reached} (the paper, tuned: {paper})")
            best_so_far = history.to_dataframe()["val_accuracy"].cummax()
            axis.plot(history["round"], best_so_far, label=f"rate {rate}: {reached}")
        axis.plot([paper], [TARGET], "k*", markersize=10, label=f"the paper: {paper}")
        axis.axhline(TARGET, color="grey", linewidth=0.5)
        axis.set(title=name, xlabel="round", ylim=(0.9, 0.975))
        axis.legend(title="rounds to 97%", loc="lower right")
    axes[0].set_ylabel("best test accuracy so far")
    figure.savefig(PLOT.value)


if __name__ == "__main__":
    app.run(main)
