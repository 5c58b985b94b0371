"""Warm-starts from a pretrained, frozen backbone and trains a head over MNIST's real writers.

The run is interrupted half way, as by Ctrl-C, and resumes from its checkpoints.
"""

import tempfile
from typing import Any

import keras
import mnist_common
import numpy as np
from absl import app, flags

import fedstate as fs

WRITERS = flags.DEFINE_string(
    "writers",
    None,
    "An .npz whose writer_train has the writer of each training image, as QMNIST gives them.",
    required=True,
)
ROUNDS = flags.DEFINE_integer("rounds", 100, "How many rounds to run.")


def pretrained(x: np.ndarray, y: np.ndarray) -> Any:
    """A model that was trained centrally, on public data."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    backbone = keras.Sequential([layers.Dense(256, "relu"), layers.BatchNormalization()])
    model = keras.Sequential([keras.Input((784,)), backbone, layers.Dense(10)])
    model.compile("adam", mnist_common.LOSS)
    model.fit(x, y, epochs=5, verbose=0)
    backbone.trainable = False
    return model


def press_ctrl_c_half_way(state: fs.ServerState, report: fs.Report) -> None:
    if state.round_num == ROUNDS.value // 2:
        raise KeyboardInterrupt


def main(argv: list[str]) -> None:
    (x, y), (x_test, y_test) = mnist_common.load()
    model, test = pretrained(x_test[:2000], y_test[:2000]), (x_test[2000:], y_test[2000:])
    server = fs.Server(optimizer=fs.optimizers.adam(0.003))
    data = fs.FederatedData.from_arrays(x, y, np.load(WRITERS.value)["writer_train"])
    sim = fs.Simulation(
        model, mnist_common.LOSS, data, server=server, clients_per_round=20, metrics=["accuracy"]
    )
    # `initialize` starts from the model's weights. This is how others go into a state.
    weights = fs.ModelWeights.from_model(model)
    start = fs.state_with_new_model_weights(
        sim.initialize(), weights.trainable, weights.non_trainable
    )
    start = server.reset_optimizer(start)
    print(f"{data}\npretrained: {sim.evaluate(start, test)['accuracy']:.3f}")
    with tempfile.TemporaryDirectory() as folder:
        try:
            sim.run(start, ROUNDS.value, checkpoint_dir=folder, on_round=press_ctrl_c_half_way)
        except KeyboardInterrupt:
            print(f"interrupted after round {fs.checkpoint.Manager(folder).rounds()[-1]}")
        state, history = sim.run(start, ROUNDS.value, checkpoint_dir=folder)
    print(f"resumed; the history has {len(history)} rounds")
    print(f"test accuracy: {sim.evaluate(state, test)['accuracy']:.3f}")


if __name__ == "__main__":
    app.run(main)
