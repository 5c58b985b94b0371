"""FedAvg on MNIST as in McMahan et al. 2017: 100 IID clients, 10 a round, batches of 10."""

import mnist_common
from absl import app, flags

import fedstate as fs

ROUNDS = flags.DEFINE_integer("rounds", 87, "How many rounds to run.")


def main(argv: list[str]) -> None:
    (x, y), test = mnist_common.load()
    sim = fs.Simulation(
        mnist_common.two_layer_network(),
        mnist_common.LOSS,
        fs.FederatedData.from_arrays(x, y, fs.partition.iid(y, num_clients=100)),
        client=fs.Client(fs.optimizers.sgd(0.1), batch_size=10),
        clients_per_round=10,
        metrics=["accuracy"],
    )
    print(sim.plan)
    _, history = sim.run(sim.initialize(), ROUNDS.value, eval_data=test, eval_every=10)
    for row in history:
        if "val_accuracy" in row:
            print(f"round {row['round']}: test accuracy: {row['val_accuracy']:.4f}")


if __name__ == "__main__":
    app.run(main)
