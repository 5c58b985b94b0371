"""The data and the model of the MNIST examples."""

from typing import Any

import keras
import numpy as np
from absl import flags

_DATA = flags.DEFINE_string("data", None, "An mnist.npz as Keras keeps it; by default, Keras's.")

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
Rows = tuple[np.ndarray, np.ndarray]


def load() -> tuple[Rows, Rows]:
    """The training and the test set, with each image as 784 values from 0 to 1."""
    if _DATA.value:
        with np.load(_DATA.value) as file:
            parts = [(file[f"x_{name}"], file[f"y_{name}"]) for name in ("train", "test")]
    else:
        parts = keras.datasets.mnist.load_data()
    train, test = ((x.reshape(len(x), -1) / np.float32(255), y) for x, y in parts)
    return train, test


def two_layer_network() -> Any:
    """The 2NN of McMahan et al. 2017: 784-200-200-10."""
    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense
    return keras.Sequential(
        [keras.Input((784,)), dense(200, "relu"), dense(200, "relu"), dense(10)]
    )
