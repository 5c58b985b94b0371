"""Federated averaging on scikit-learn's bundled digits. It needs no download."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow's notes on CPUs and missing GPUs

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fedstate as fs

x, y = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(x / 16, y, random_state=0)
data = fs.FederatedData.from_arrays(x, y, fs.partition.dirichlet(y, num_clients=20))

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
sim = fs.Simulation(
    model, "sparse_categorical_crossentropy", data, clients_per_round=5, metrics=["accuracy"]
)
print(data, sim.plan, sep="\n")

state, history = sim.run(sim.initialize(), rounds=100)
print(f"test accuracy: {sim.evaluate(state, (x_test, y_test))['accuracy']:.3f}")
