"""A round is the weighted mean of `model.fit` on each client."""

import attrs
import keras
import numpy as np
import pytest
from networks import (
    IN_ORDER,
    IS_KERAS_2,
    LOGITS,
    clients,
    fit_each,
    layers,
    mlp,
    needs_keras_3,
    sequential,
    simulation,
)
from support import assert_close, assert_identical, leaves

import fedstate as fs

SIDE_BY_SIDE = fs.Plan(vectorize=True, aggregate="device")
PLANS = [
    fs.Plan(),
    fs.Plan(compile="none", aggregate="device"),
    fs.Plan(vectorize=False, short_batches="exact", compile=None if IS_KERAS_2 else "xla"),
]
if not IS_KERAS_2:
    PLANS += [SIDE_BY_SIDE, fs.Plan(vectorize=False, chunk_size=2, workers=2, aggregate="device")]


def check(model, raw, loss=LOGITS, plans=(fs.Plan(),), client=IN_ORDER, fit=None, **options):
    before = model.get_weights()
    expected, logs = fit_each(model, raw, loss, **(fit or {}), **options)
    for plan in plans:
        sim = simulation(model, raw, loss, client=client, plan=plan, **options)
        state, report = sim.next(sim.initialize())
        assert_close(state.model, expected, 1e-4)
        assert list(report.client_metrics) == list(raw)
        for client_id, found in report.client_metrics.items():
            # On TensorFlow, Keras averages each output's loss over batches, and not over rows.
            found = {k: value for k, value in found.items() if not k.endswith("_loss")}
            assert found == pytest.approx({k: logs[client_id][k] for k in found}, abs=1e-4)
    assert_identical(model.get_weights(), before)
    return sim, report


def test_uneven_clients_with_batch_norm_and_momentum_under_every_plan():
    client = fs.Client(fs.optimizers.sgd(0.1, 0.9), batch_size=10, epochs=2, shuffle=False)
    _, report = check(
        mlp(layers.BatchNormalization(momentum=0.8)),
        clients([23, 4, 41]),
        plans=PLANS,
        client=client,
        fit={"momentum": 0.9, "epochs": 2},
        metrics=["accuracy"],
    )
    for name in ("loss", "accuracy"):
        each = [found[name] for found in report.client_metrics.values()]
        assert report.metrics[name] == pytest.approx(np.average(each, weights=[23, 4, 41]))


def test_regularisers_constraints_and_sample_weights():
    dense = layers.Dense(
        5,
        kernel_regularizer=keras.regularizers.L2(0.1),
        kernel_constraint=keras.constraints.NonNeg(),
    )
    raw = {i: (x, y, np.abs(x[:, 0])) for i, (x, y) in clients([13, 7]).items()}
    _, report = check(mlp(dense), raw, metrics=["accuracy"], weighted_metrics=["accuracy"])
    assert list(report.metrics) == ["loss", "accuracy", "weighted_accuracy"]


def test_dict_inputs_and_several_outputs():
    inputs = {"id": keras.Input((), dtype="int32", name="id"), "x": keras.Input((4,), name="x")}
    hidden = layers.Concatenate()([layers.Embedding(3, 2)(inputs["id"]), inputs["x"]])
    outputs = {"a": layers.Dense(3, name="a")(hidden), "b": layers.Dense(1, name="b")(hidden)}
    raw = {
        i: ({"x": x, "id": y}, {"a": y, "b": x[:, :1]}) for i, (x, y) in clients([13, 7]).items()
    }
    _, report = check(
        keras.Model(inputs, outputs),
        raw,
        {"a": LOGITS, "b": "mse"},
        loss_weights={"a": 1.0, "b": 0.3},
        metrics={"a": ["accuracy"], "b": ["mae"]},
    )
    found = report.metrics
    assert len(found) == 5 and found["loss"] == pytest.approx(
        found["a_loss"] + 0.3 * found["b_loss"]
    )


@pytest.mark.parametrize("recurrent", [False, True])
def test_masked_sequences_train_and_evaluate(recurrent):
    body = layers.LSTM(4, return_sequences=True) if recurrent else layers.Dense(4)
    model = sequential(
        (5,), layers.Embedding(4, 3, mask_zero=True), body, layers.Dense(4), dtype="int32"
    )
    rng = np.random.default_rng(0)
    x, y = rng.integers(1, 4, (2, 45, 5))
    x[np.arange(5) >= rng.integers(1, 6, (45, 1))] = 0
    raw = {0: (x[:13], y[:13]), 1: (x[13:], y[13:])}
    # On JAX, `fit` loses the mask on the way to its metrics; `evaluate` does not.
    check(model, raw, metrics=["accuracy"] if keras.backend.backend() == "tensorflow" else None)
    sim = simulation(model, raw, metrics=["accuracy"])
    model.compile("sgd", LOGITS, metrics=["accuracy"])
    found = sim.evaluate(sim.initialize(), (x, y))
    assert found == pytest.approx(model.evaluate(x, y, verbose=0, return_dict=True), abs=1e-5)
    if not recurrent:
        hits = model.predict(x, verbose=0).argmax(-1) == y
        assert found["accuracy"] == pytest.approx(hits[x > 0].mean())


def test_convolutions():
    body = [layers.Conv2D(4, 3, strides=2), layers.BatchNormalization(), layers.DepthwiseConv2D(2)]
    body += [layers.Conv2DTranspose(2, 2), layers.MaxPooling2D(), layers.Flatten(), layers.Dense(3)]
    check(sequential((9, 9, 2), *body), clients([13, 7], (9, 9, 2)))


class Centred(layers.Layer):
    """Mixes the rows of a batch, and adds a loss."""

    def call(self, inputs):
        ops = keras.backend if IS_KERAS_2 else keras.ops
        self.add_loss(ops.mean(inputs**2))
        return inputs - ops.mean(inputs, 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (mlp(Centred()), LOGITS),
        lambda: (mlp(layers.ActivityRegularization(l2=0.1)), LOGITS),
        lambda: (mlp(layers.Softmax(axis=0)), LOGITS),
        lambda: (mlp(), lambda y, logits: (logits - logits[::-1] / 2) ** 2),
    ],
)
def test_padding_is_never_used_where_it_could_reach_real_rows(make):
    model, loss = make()
    sim, _ = check(model, clients([13, 7]), loss)
    assert sim.plan.short_batches == "exact"
    with pytest.raises(ValueError, match="cannot be masked"):
        simulation(model, clients([13, 7]), loss, plan=fs.Plan(short_batches="masked"))


def test_a_subclassed_model_that_is_not_built_yet():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.norm = layers.Dense(3), layers.BatchNormalization()

        def call(self, x, training=False):
            return self.norm(self.dense(x), training=training)

    model = Net()
    simulation(model, clients([3]))
    check(model, clients([13, 20]))


@needs_keras_3
@pytest.mark.parametrize("reduction", ["sum", "mean_with_sample_weight"])
def test_other_reductions_and_counting_metrics(reduction):
    model = sequential((4,), layers.Dense(1, "sigmoid"))
    raw = {i: (x, y % 2, np.abs(x[:, 0])) for i, (x, y) in clients([23, 7]).items()}
    metrics = [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision"), "accuracy"]
    sim, _ = check(
        model, raw, keras.losses.BinaryCrossentropy(reduction=reduction), metrics=metrics
    )
    assert sim.plan.short_batches == "masked"


def test_gradient_clipping():
    check(mlp(), clients([23]), client=attrs.evolve(IN_ORDER, clip_norm=0.2), fit={"clip": 0.2})


def test_full_batches_step_limits_and_the_proximal_term():
    raw, model = clients([23, 12]), mlp()
    check(model, raw, client=attrs.evolve(IN_ORDER, batch_size=None), fit={"batch_size": 23})

    def trained(**options):
        sim = simulation(model, {0: raw[0]}, client=attrs.evolve(IN_ORDER, **options))
        return [np.asarray(w) for w in sim.next(sim.initialize())[0].model.trainable]

    one, two = (fit_each(model, {0: (raw[0][0][:n], raw[0][1][:n])})[0][0] for n in (10, 20))
    assert_close(trained(max_steps=2), two)
    pulled = [b - 0.1 * 3 * (a - w) for w, a, b in zip(model.get_weights(), one, two, strict=True)]
    assert_close(trained(max_steps=2, proximal=3), pulled)


def test_evaluation_pooled_and_by_client():
    model, raw = sequential((4,), layers.BatchNormalization(), layers.Dense(1, "sigmoid")), {}
    for i, (x, y) in clients([2500, 0, 33, 9, *[2] * 70]).items():
        raw[f"c{i}"] = (x, y % 2)
    options = {"metrics": ["accuracy", keras.metrics.AUC(name="auc")]}
    sim = simulation(model, raw, "binary_crossentropy", **options)
    state, data = sim.initialize(), fs.FederatedData.from_clients(raw)
    pooled, each = sim.evaluate(state, data), sim.evaluate(state, data, per_client=True)
    model.compile("sgd", "binary_crossentropy", **options)

    def expected(x, y):
        scores = model.evaluate(x, y, verbose=0, return_dict=True)
        scores |= {} if np.ptp(y) else {"auc": np.nan}
        return pytest.approx(scores, abs=1e-5, nan_ok=True)

    assert pooled == expected(*map(np.concatenate, zip(*raw.values(), strict=True)))
    assert len(each) == 73 and "c1" not in each
    for client in ("c0", "c2", "c3", "c73"):
        assert each[client] == expected(*raw[client])


def attending_across_rows():
    inputs = keras.Input((4,))
    return keras.Model(inputs, layers.Dense(3)(layers.Attention()([inputs, inputs])))


@needs_keras_3
@pytest.mark.parametrize(
    ("make", "metrics"),
    [
        (attending_across_rows, None),
        (lambda: mlp(layers.Softmax(axis=-2)), None),
        (lambda: mlp(layers.LayerNormalization(axis=-1), layers.UnitNormalization(-2)), None),
        (mlp, lambda: [keras.metrics.CosineSimilarity(axis=0)]),
    ],
)
@pytest.mark.filterwarnings("ignore:You are using a softmax")
def test_stock_code_that_works_across_rows_is_not_padded(make, metrics):
    raw = {i: (x, x[:, :3]) for i, (x, _) in clients([13, 7]).items()}
    sim, _ = check(make(), raw, "mse", metrics=metrics and metrics())
    assert sim.plan.short_batches == "exact"


@pytest.mark.parametrize("length", [10, 5])
def test_labels_without_the_outputs_last_axis(length):
    model = sequential((length, 2), layers.Dense(1))
    raw = {i: (x, x[..., 0]) for i, (x, _) in clients([13, 7], (length, 2)).items()}
    check(model, raw, "mse")
    sim = simulation(model, {0: (raw[0][0], raw[0][1][..., None])}, "mse")
    expected = model.evaluate(*raw[0], verbose=0)
    assert sim.evaluate(sim.initialize(), raw[0])["loss"] == pytest.approx(expected, abs=1e-5)


def test_batch_norm_on_one_channel():
    check(sequential((1,), layers.BatchNormalization(), layers.Dense(3)), clients([13, 7], (1,)))


def test_normalization_follows_the_state_and_not_the_models_own_weights():
    (x, y), other = clients([20])[0], mlp(layers.Normalization())
    adapted = mlp(layers.Normalization())
    adapted.layers[1].adapt(50 + 10 * np.random.default_rng(0).normal(size=(30, 6)))
    before, weights = other.predict(x, verbose=0), fs.ModelWeights.from_model(adapted)
    sim = simulation(other, {0: (x, y)}, client=IN_ORDER)
    assert_close(
        sim.next(sim.initialize(weights))[0].model, fit_each(adapted, {0: (x, y)})[0], 1e-4
    )
    assert_close(other(x), before)
    weights.assign_weights_to(other)
    assert_close(other.predict(x, verbose=0), adapted(x))


def test_a_layer_that_assigns_its_kernel_trains_from_the_assigned_value():
    class Halving(layers.Dense):
        def call(self, inputs, training=False):
            if training:
                self.kernel.assign(self.kernel / 2)
            return super().call(inputs)

    model, (x, _) = sequential((4,), Halving(3, use_bias=False)), clients([10])[0]
    sim = simulation(model, {0: (x, x[:, :3])}, "mse")
    kernel = model.get_weights()[0] / 2
    expected = kernel - 0.1 * 2 * x.T @ (x @ kernel - x[:, :3]) / 30
    assert_close(sim.next(sim.initialize())[0].model.trainable, [expected])


@needs_keras_3
def test_spectral_normalization():
    """The oracle is one power iteration and one step, in NumPy."""
    dense = layers.Dense(
        3, use_bias=False, kernel_initializer=keras.initializers.RandomNormal(0, 3)
    )
    model, (x, _) = sequential((4,), layers.SpectralNormalization(dense)), clients([10])[0]
    sim = simulation(model, {0: (x, x[:, :3])}, "mse")
    first = sim.initialize()
    kernel, u = leaves(first.model)
    v = u @ kernel.T / np.linalg.norm(u @ kernel.T)
    kernel = kernel / np.linalg.norm(v @ kernel)
    expected = kernel - 0.1 * 2 * x.T @ (x @ kernel - x[:, :3]) / 30
    assert_close(sim.next(first)[0].model.trainable, [expected], 1e-4)


@pytest.mark.skipif(not IS_KERAS_2, reason="`fit` of Keras 3 converts no control flow")
def test_python_control_flow_in_a_keras_2_layer():
    import tensorflow as tf

    class Damped(layers.Layer):
        def call(self, inputs):
            if tf.reduce_max(inputs) > 0.5:
                inputs = inputs / 10
            return inputs

    check(mlp(Damped()), clients([13, 7]))


@needs_keras_3
def test_float8_layers_are_refused():
    model = mlp()
    model.layers[0].quantize("float8")
    with pytest.raises(ValueError, match="float8"):
        simulation(model, clients([5]))


@needs_keras_3
def test_users_loss_sees_only_real_rows_while_the_layers_are_compiled_once():
    traced, seen = [], set()

    def centred(y, predictions):
        seen.add(predictions.shape[0])
        return keras.ops.square(predictions - keras.ops.mean(predictions, 0) - y)

    def note(kernel):
        traced.append(kernel)
        return keras.ops.sum(kernel**2)

    model = mlp(layers.BatchNormalization(), layers.Dense(3, kernel_regularizer=note))
    raw = {i: (x, x[:, :3]) for i, (x, _) in clients([13, 7, 24, 10]).items()}
    check(model, raw, centred, plans=[fs.Plan(compile="xla")], metrics=["mae"])
    sim = simulation(model, raw, centred, plan=fs.Plan(compile="xla"))
    traced.clear(), seen.clear()
    sim.next(sim.initialize())
    assert seen == {3, 4, 7, 10} and len(traced) < 4
