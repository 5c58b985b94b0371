"""Synchronous rounds against FedBuff on MNIST, by a simulated clock on which clients differ."""

import heapq

import mnist_common
import numpy as np
from absl import app, flags

import fedstate as fs

TARGET = flags.DEFINE_float("target", 0.95, "The test accuracy to reach.")
CLIENTS, AT_ONCE, MOST_ROUNDS = 200, 40, 2000


def main(argv: list[str]) -> None:
    (x, y), test = mnist_common.load()
    data = fs.FederatedData.from_arrays(x, y, fs.partition.dirichlet(y, CLIENTS, alpha=1.0))
    model = mnist_common.two_layer_network()
    sim = fs.Simulation(model, mnist_common.LOSS, data, clients_per_round=1, metrics=["accuracy"])
    server, seconds = fs.Server(max_staleness=20), np.random.default_rng(0).lognormal(size=CLIENTS)

    def update(state: fs.ServerState, client: int) -> fs.ClientUpdate:
        """A round of one client stands in for its own training."""
        pairs = zip(
            sim.next(state, [client])[0].model.trainable, state.model.trainable, strict=True
        )
        delta = [np.subtract(new, old) for new, old in pairs]
        return fs.ClientUpdate.from_delta(delta, data.sizes[client], client, state.round_num)

    def race(buffer: int) -> str:
        """With a buffer of all who train at once, each round waits for its slowest client."""
        rng, state, now, updates = np.random.default_rng(0), sim.initialize(), 0.0, 0
        training: list[tuple[float, int, fs.ServerState]] = []
        while sim.evaluate(state, test, batch_size=500)["accuracy"] < TARGET.value:
            if state.round_num == MOST_ROUNDS:
                return "not reached"
            current = server.open(state)
            while current.accepted < buffer:
                if buffer < AT_ONCE or not training:
                    idle = np.setdiff1d(range(CLIENTS), [client for _, client, _ in training])
                    for client in map(int, rng.choice(idle, AT_ONCE - len(training), False)):
                        heapq.heappush(training, (now + float(seconds[client]), client, state))
                now, client, base = heapq.heappop(training)
                current.add(update(base, client))
                updates += 1
            state, _ = current.close()
        return f"{now:.0f} | {state.round_num} | {updates}"

    print("| Training | Seconds | Rounds | Updates |\n|---|---|---|---|")
    for name, buffer in (("synchronous", AT_ONCE), ("buffer of 20", 20), ("buffer of 10", 10)):
        print(f"| {name} | {race(buffer)} |", flush=True)


if __name__ == "__main__":
    app.run(main)
