"""Rules against attacks on MNIST with skewed labels: a table of test accuracy, and a heat map."""

import matplotlib.pyplot as plt
import mnist_common
import numpy as np
from absl import app, flags

import fedstate as fs
from fedstate import aggregators, attacks

CLIENTS, F = 25, 5
HOSTILE = range(F)
RULES = {
    "mean": aggregators.mean(weighted=False),
    "median": aggregators.median(),
    "trimmed mean": aggregators.trimmed_mean(F / CLIENTS),
    "Multi-Krum": aggregators.krum(F, CLIENTS - F),
    "geometric median": aggregators.geometric_median(),
    "centered clipping": aggregators.centered_clipping(0.3),
    "bucketed median": aggregators.bucketed(aggregators.median(), 2),
    "NNM median": aggregators.mixed(aggregators.median(), F),
    "ARC NNM median": aggregators.rank_clipped(aggregators.mixed(aggregators.median(), F), F),
}
ATTACKS = {
    "none": None,
    "sign flip": attacks.sign_flip(HOSTILE, 5.0),
    "gaussian": attacks.gaussian(HOSTILE, 1.0),
    "label flip": attacks.label_flip(HOSTILE),
    "inner product": attacks.inner_product(HOSTILE, 4.0),
    "ALIE": attacks.alie(HOSTILE),
    "min-max": attacks.min_max(HOSTILE),
}

ROUNDS = flags.DEFINE_integer("rounds", 20, "How many rounds each pair gets.")
ROWS = flags.DEFINE_list("rules", list(RULES), "The rows of the table.")
COLUMNS = flags.DEFINE_list("attacks", list(ATTACKS), "Its columns.")
PLOT = flags.DEFINE_string("plot", "attack.png", "Where the heat map goes.")


def draw(table: np.ndarray) -> None:
    _, axis = plt.subplots(figsize=(8, 5), layout="constrained")
    axis.imshow(table, vmin=0, vmax=1, cmap="viridis", aspect="auto")
    axis.set_xticks(range(len(COLUMNS.value)), COLUMNS.value)
    axis.set_yticks(range(len(ROWS.value)), ROWS.value)
    axis.set_title(f"Test accuracy with {F} of {CLIENTS} clients hostile")
    for (row, column), value in np.ndenumerate(table):
        colour = "black" if value > 0.6 else "white"
        axis.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour)
    plt.savefig(PLOT.value)


def main(argv: list[str]) -> None:
    (x, y), test = mnist_common.load()
    data = fs.FederatedData.from_arrays(x, y, fs.partition.dirichlet(y, CLIENTS, alpha=0.3))
    model = mnist_common.two_layer_network()

    def accuracy(rule: str, attack: str) -> float:
        sim = fs.Simulation(
            model,
            mnist_common.LOSS,
            data,
            client=fs.Client(batch_size=25, max_steps=10),
            server=fs.Server(RULES[rule]),
            metrics=["accuracy"],
            attack=ATTACKS[attack],
        )
        state, _ = sim.run(sim.initialize(), ROUNDS.value, progress=False)
        return sim.evaluate(state, test, batch_size=500)["accuracy"]

    print("| Rule |", " | ".join(COLUMNS.value), "|\n" + "|---" * (len(COLUMNS.value) + 1) + "|")
    table = []
    for rule in ROWS.value:
        table.append([accuracy(rule, attack) for attack in COLUMNS.value])
        print(f"| {rule} |", " | ".join(f"{value:.3f}" for value in table[-1]), "|", flush=True)
    draw(np.array(table))


if __name__ == "__main__":
    app.run(main)
