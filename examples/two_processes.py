"""One run on two JAX processes, which this script starts on this machine.

On a cluster, start one process on each host, with the first host's address.
"""

import os
import socket
import subprocess
import sys

from absl import app, flags

PROCESS = flags.DEFINE_integer("process", None, "This process's number; by default, start both.")
ADDRESS = flags.DEFINE_string("address", None, "Where process 0 listens.")


def train(process: int, address: str) -> None:
    os.environ["KERAS_BACKEND"] = "jax"
    import jax

    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    import keras
    from sklearn.datasets import load_digits

    import fedstate as fs

    keras.utils.set_random_seed(0)
    x, y = load_digits(return_X_y=True)
    sim = fs.Simulation(
        keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]),
        "sparse_categorical_crossentropy",
        fs.FederatedData.from_arrays(x / 16, y, fs.partition.iid(y, num_clients=20)),
        server=fs.Server(fs.aggregators.median()),
        clients_per_round=10,
        metrics=["accuracy"],
        device=jax.devices(),
    )
    _, history = sim.run(sim.initialize(), rounds=50)
    print(f"process {process} of {sim.plan.device}: accuracy: {history[-1]['accuracy']:.3f}")


def main(argv: list[str]) -> int:
    if PROCESS.value is not None:
        train(PROCESS.value, str(ADDRESS.value))
        return 0
    with socket.create_server(("127.0.0.1", 0)) as unused:
        command = [sys.executable, __file__, f"--address=127.0.0.1:{unused.getsockname()[1]}"]
    children = [subprocess.Popen([*command, f"--process={process}"]) for process in range(2)]
    return int(any([child.wait() for child in children]))  # noqa: C419  It waits for both.


if __name__ == "__main__":
    app.run(main)
