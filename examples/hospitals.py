"""A study of uneven sites, on scikit-learn's breast cancer data dealt out to six of them."""

import keras
from sklearn.datasets import load_breast_cancer

import fedstate as fs

x, y = load_breast_cancer(return_X_y=True, as_frame=True)
frame = ((x - x.mean()) / x.std()).assign(malignant=1 - y, site=fs.partition.dirichlet(y, 6, 2))
rest, test = fs.FederatedData.from_frame(frame, client="site", label="malignant").split(0.2)
train, validation = rest.split(0.2)
model = keras.Sequential([keras.layers.Dense(16, "relu"), keras.layers.Dense(1, "sigmoid")])
client, metrics = fs.Client(class_weight={1: 2}), ["accuracy", keras.metrics.AUC()]
sim = fs.Simulation(model, "binary_crossentropy", train, client=client, metrics=metrics)
_, history = sim.run(sim.initialize(), 500, eval_data=validation, monitor="val_loss", patience=20)
print(sim.evaluate(history.best, test, per_client=True).to_dataframe())
