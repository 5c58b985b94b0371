"""A script for the helpers that TFF removed, ported. Comments show the lines that changed."""

from typing import Any

import psutil
import tensorflow as tf
import tensorflow_federated as tff
from sklearn.datasets import load_digits

import fedstate as fs
import fedstate.tff

tf.keras.utils.set_random_seed(0)
x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")
datasets = [tf.data.Dataset.from_tensor_slices((x[i::5], y[i::5])).batch(20) for i in range(5)]
loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def keras_model() -> Any:
    layers = tf.keras.layers
    body = [layers.Dense(32, "relu"), layers.BatchNormalization(momentum=0.9), layers.Dense(10)]
    return tf.keras.Sequential([tf.keras.Input((64,)), *body])


def model_fn() -> Any:
    # Was: tff.learning.from_keras_model
    return tff.learning.models.from_keras_model(keras_model(), loss, datasets[0].element_spec)


# Was: tff.learning.build_federated_averaging_process(model_fn, client_optimizer_fn)
process = fedstate.tff.build_process(model_fn, fs.optimizers.sgd(0.1))
state = process.initialize()

model = keras_model()
model.compile("sgd", loss, metrics=["accuracy"])
model.fit(x[:200], y[:200], verbose=0)
# Was: tff.learning.state_with_new_model_weights
state = fs.state_with_new_model_weights(
    state,
    trainable_weights=[v.numpy() for v in model.trainable_weights],
    non_trainable_weights=[v.numpy() for v in model.non_trainable_weights],
)

for _ in range(10):
    state, metrics = process.next(state, datasets)
    print(f"round {state.round_num}: loss {metrics['train']['loss']:.3f}")

state.model.assign_weights_to(model)
print(f"accuracy: {model.evaluate(x, y, verbose=0)[1]:.3f}")

# TFF would leave its worker process running.
for worker in psutil.Process().children():
    worker.kill()
