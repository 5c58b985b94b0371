import keras
import numpy as np
import pytest
from networks import LOGITS, clients, layers, mlp, sequential
from support import assert_close, assert_identical

pytest.importorskip("tf2onnx", reason="the tensorflow environment runs these")

import onnx
import onnxruntime

import fedstate as fs
from fedstate.export import ExportError, to_onnx

X, Y = clients([5])[0]


def state_of(model):
    return fs.ServerState(fs.ModelWeights.from_model(model))


def tensor(folder, name):
    return onnx.numpy_helper.to_array(onnx.load_tensor(folder / "test_data_set_0" / f"{name}.pb"))


def predict(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {x.name: a for x, a in zip(session.get_inputs(), inputs, strict=True)})


def test_the_test_case_has_the_states_weights_and_the_model_keeps_its_own(tmp_path):
    model = sequential((4,), layers.Dense(1, use_bias=False))
    before, weights = model.get_weights(), np.arange(4, dtype="f4")[:, None]
    path = to_onnx(
        fs.ServerState(fs.ModelWeights([weights])),
        model,
        tmp_path,
        X,
        loss="mse",
        labels=Y[:, None],
    )
    onnx.checker.check_model(path)
    assert_identical(tensor(tmp_path, "input_0"), X.astype("f4"))
    assert_close(tensor(tmp_path, "output_0"), X @ weights)
    assert_close(tensor(tmp_path, "gradient_0"), 2 * X.T @ (X @ weights - Y[:, None]) / 5)
    assert_close(predict(path, np.ones((7, 4), "f4")), np.full((7, 1), 6))
    assert_identical(model.get_weights(), before)


def test_dict_inputs_and_outputs(tmp_path):
    inputs = {"z": keras.Input((None,), dtype="int32", name="z"), "a": keras.Input((4,), name="a")}
    outputs = {"y": layers.Dense(2)(inputs["a"]), "b": layers.Embedding(3, 2)(inputs["z"])}
    model = keras.Model(inputs, outputs)
    path = to_onnx(state_of(model), model, tmp_path, {"z": np.ones((5, 3), int), "a": X})
    assert [x.name for x in onnx.load(path).graph.input] == ["a", "z"]
    found = predict(path, X.astype("f4"), np.ones((5, 11), "i4"))
    assert_close(found, model({"a": X, "z": np.ones((5, 11))}))


def test_a_subclassed_model_gets_a_dynamic_length(tmp_path):
    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.gru = layers.GRU(3, return_sequences=True)

        def call(self, x):
            return self.gru(x)

    model, long = Tagger(), np.ones((1, 9, 2), "f4")
    model(long)
    assert_close(
        predict(to_onnx(state_of(model), model, tmp_path, np.ones((2, 4, 2))), long), model(long)
    )


def test_only_the_files_of_an_earlier_export_are_replaced(tmp_path):
    model, ours = mlp(), tmp_path / "ours"
    to_onnx(state_of(model), model, ours, X, loss=LOGITS, labels=Y)
    (ours / "test_data_set_0" / "gradient_9.pb").write_text("mine")
    to_onnx(state_of(model), model, ours, X[:2])
    names = sorted(path.name for path in ours.rglob("*.*"))
    assert names == ["gradient_9.pb", "input_0.pb", "model.onnx", "output_0.pb"]
    assert len(tensor(ours, "input_0")) == 2
    (tmp_path / "model.onnx").write_text("someone's model")
    with pytest.raises(FileExistsError, match="not from an export"):
        to_onnx(state_of(model), model, tmp_path, X)
    assert (tmp_path / "model.onnx").read_text() == "someone's model"


class Fickle(layers.Layer):
    """Computes something else when it is traced."""

    def call(self, inputs):
        return inputs + (0.0 if hasattr(inputs, "numpy") else 0.5)


class Special(layers.Layer):
    def call(self, inputs):
        import tensorflow as tf

        return tf.math.digamma(inputs**2 + 1)


@pytest.mark.parametrize(("layer", "message"), [(Fickle, "disagrees"), (Special, "Digamma")])
def test_what_onnx_computes_wrongly_or_not_at_all_raises_and_writes_nothing(
    tmp_path, layer, message
):
    model = mlp(layer())
    with pytest.raises(ExportError, match=message):
        to_onnx(state_of(model), model, tmp_path / "out", X)
    assert not (tmp_path / "out").exists()


def test_mnist_has_the_same_accuracy_in_onnx_runtime(tmp_path, data_file):
    mnist = np.load(data_file("mnist.npz"))
    x, x_test = (mnist[name].reshape(-1, 784) / np.float32(255) for name in ("x_train", "x_test"))
    keras.utils.set_random_seed(0)
    model = sequential(
        (784,), layers.Dense(200, "relu"), layers.Dense(200, "relu"), layers.Dense(10)
    )
    data = fs.FederatedData.from_arrays(x, mnist["y_train"], fs.partition.iid(len(x), 100))
    sim = fs.Simulation(model, LOGITS, data, clients_per_round=10, metrics=["accuracy"])
    state, _ = sim.run(sim.initialize(), 20)
    (logits,) = predict(to_onnx(state, model, tmp_path, x_test[:4]), x_test)
    accuracy = sim.evaluate(state, (x_test, mnist["y_test"]))["accuracy"]
    assert (logits.argmax(1) == mnist["y_test"]).mean() == pytest.approx(accuracy, abs=1e-6)
    assert accuracy > 0.94


def test_a_string_lookup_is_exported(tmp_path):
    import onnxruntime

    layers, words = keras.layers, np.array([["b"], ["é"], ["unknown"]])
    lookup = layers.StringLookup(vocabulary=["a", "b", "é"])
    model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, layers.Embedding(4, 2)])
    state = fs.Server().initialize(fs.ModelWeights.from_model(model))
    session = onnxruntime.InferenceSession(to_onnx(state, model, tmp_path, words))
    (found,) = session.run(None, {session.get_inputs()[0].name: words.astype(object)})
    assert found[:, 0].tolist() == state.model.trainable[0][[2, 3, 0]].tolist()
