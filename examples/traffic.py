"""Accuracy against bytes sent on MNIST, for each codec."""

import mnist_common
import numpy as np
from absl import app, flags

import fedstate as fs

ROUNDS = flags.DEFINE_integer("rounds", 50, "How many rounds each run gets.")
SEEDS = flags.DEFINE_integer("seeds", 3, "How many runs each accuracy is the mean of.")
CODECS = {
    "none": None,
    **{f"quantize({bits})": fs.compression.quantize(bits) for bits in (8, 4, 2)},
    **{f"top_k({fraction})": fs.compression.top_k(fraction) for fraction in (0.05, 0.005)},
}


def main(argv: list[str]) -> None:
    (x, y), test = mnist_common.load()
    data = fs.FederatedData.from_arrays(x, y, fs.partition.iid(y, num_clients=100))
    model = mnist_common.two_layer_network()
    print("| Codec | Sent, MB | Test accuracy |\n|---|---|---|")
    for name, codec in CODECS.items():
        sim = fs.Simulation(
            model,
            mnist_common.LOSS,
            data,
            clients_per_round=10,
            metrics=["accuracy"],
            compression=codec,
        )
        runs = [sim.varied(seed=s).run(sim.initialize(), ROUNDS.value) for s in range(SEEDS.value)]
        accuracy = np.mean([sim.evaluate(state, test)["accuracy"] for state, _ in runs])
        print(f"| {name} | {sum(runs[0][1]['bytes_up']) / 1e6:.1f} | {accuracy:.4f} |", flush=True)


if __name__ == "__main__":
    app.run(main)
