"""Class weights, predictions, tables by client and chosen cohorts, against Keras."""

import keras
import numpy as np
import pandas as pd
import pytest
from networks import (
    IN_ORDER,
    LOGITS,
    clients,
    fit_each,
    layers,
    mlp,
    read_when_sampled,
    sequential,
    simulation,
)
from support import assert_close, update

import fedstate as fs

on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="needs text")


@pytest.mark.parametrize("form", ["sparse", "column", "one-hot", "read when sampled"])
def test_class_weight_trains_as_fit(form):
    (x, y), weights, model, loss = clients([23])[0], {0: 0.5, 1: 1.0, 2: 20.0}, mlp(), LOGITS
    if form == "one-hot":
        y, loss = np.eye(3)[y], keras.losses.CategoricalCrossentropy(from_logits=True)
    raw = {0: (x, y[:, None] if form == "column" else y)}
    data = read_when_sampled(raw) if "read" in form else fs.FederatedData.from_clients(raw)
    client = fs.Client(fs.optimizers.sgd(0.01), shuffle=False, class_weight={0: 0.5, 2: 20})
    sim = fs.Simulation(model, loss, data, client=client)
    state, report = sim.next(first := sim.initialize())
    tuned = sim.weights_for(sim.fine_tune(first), 0)
    model.compile(keras.optimizers.SGD(0.01), loss)
    logs = model.fit(*raw[0], 10, verbose=0, shuffle=False, class_weight=weights).history
    assert_close([state.model.trainable, tuned.trainable], [model.get_weights()] * 2)
    assert report.metrics["loss"] == pytest.approx(logs["loss"][0], 1e-4)
    assert sim.evaluate(state, data)["loss"] == pytest.approx(
        model.evaluate(*raw[0], verbose=0), 1e-4
    )


def test_class_weight_takes_names_and_multiplies_sample_weights():
    table = pd.DataFrame({"site": 0, "x": 1.0, "y": ["no", "yes"], "w": [2, 3]})
    data = fs.FederatedData.from_frame(table, "site", "y", sample_weight="w")
    assert data.with_class_weights([("yes", 5)], True)[0][2].tolist() == [2, 15]
    with pytest.raises(ValueError, match=r"key 'Yes'.*\['no', 'yes'\]"):
        data.with_class_weights([("Yes", 5)], True)
    with pytest.raises(ValueError, match=r"class_weight\[1\] must lie in"):
        fs.Client(class_weight={1: -1})


def two_outputs():
    inputs = keras.Input((4,))
    hidden = layers.Dropout(0.0)(layers.BatchNormalization()(layers.Dense(5, "tanh")(inputs)))
    return keras.Model(
        inputs, [layers.Dense(3, name="a")(hidden), layers.Dense(1, name="b")(hidden)]
    )


@pytest.mark.parametrize("rows", [1, 45, 2100])
def test_predict_equals_keras(rows):
    model, raw = two_outputs(), {i: (x, [y, x[:, :1]]) for i, (x, y) in clients([20, 13]).items()}
    sim = simulation(model, raw, [LOGITS, "mse"], personal=["b"])
    state, x = sim.next(sim.initialize())[0], clients([rows], seed=1)[0][0]
    for client in (None, 1):
        sim.weights_for(state, client).assign_weights_to(model)
        assert_close(sim.predict(state, x.tolist(), client), model.predict(x, 512, verbose=0))


def test_predict_picks_a_frames_columns_by_name_and_checks_tokens():
    table = pd.DataFrame({"site": [0, 1], "p": [1, 2], "q": [0, 1], "y": [0, 2]})
    model = sequential((2,), layers.Embedding(3, 2), layers.Flatten(), layers.Dense(3))
    sim = fs.Simulation(model, LOGITS, fs.FederatedData.from_frame(table, "site", "y"))
    state, expected = sim.initialize(), model.predict(np.array([[1, 0], [2, 1]]), verbose=0)
    for given in (table[["y", "q", "p"]], table[["q", "p"]]):
        assert_close(sim.predict(state, given), expected)
    with pytest.raises(ValueError, match=r"row 1 .*token 3"):
        sim.predict(state, [[0, 0], [3, 0]])


def test_each_output_has_its_loss_as_in_fit():
    model, raw = two_outputs(), {i: (x, [y, x[:, :1]]) for i, (x, y) in clients([23, 7]).items()}
    options = {"loss": [LOGITS, "mse"], "loss_weights": [1.0, 0.3]}
    sim = simulation(model, raw, client=IN_ORDER, **options)
    report, logs = sim.next(sim.initialize())[1], fit_each(model, raw, **options)[1]
    assert set(report.metrics) == {"loss", "a_loss", "b_loss"}
    assert report.client_metrics[1] == pytest.approx(logs[1], 1e-4)
    # Of several batches, TensorFlow's `fit` weighs only the whole loss by their rows.
    own = report.client_metrics[0]
    assert own["a_loss"] + 0.3 * own["b_loss"] == pytest.approx(logs[0]["loss"], 1e-4)


def test_a_table_by_site_has_rows_and_no_auc_for_one_class():
    raw = {
        name: (x, y % 2) for name, (x, y) in zip("abc", clients([9, 14, 5]).values(), strict=True)
    }
    raw["c"] = raw["c"][0], np.zeros(5)
    model = sequential((4,), layers.Dense(1, "sigmoid"))
    metrics = ["accuracy", keras.metrics.AUC(name="auc"), keras.metrics.AUC(curve="PR", name="pr")]
    sim = simulation(model, raw, "binary_crossentropy", metrics=metrics)
    state, report = sim.next(sim.initialize())
    by_site = sim.evaluate(state, fs.FederatedData.from_clients(raw), per_client=True)
    for table in (by_site.to_dataframe(), report.to_dataframe()):
        assert list(table) == ["rows", "loss", "accuracy", "auc", "pr"]
        assert table["rows"].to_dict() == {"a": 9, "b": 14, "c": 5}
        assert table.isna().sum(axis=1).tolist() == [0, 0, 2]
    oracle = keras.metrics.AUC()(raw["b"][1][:, None], sim.predict(state, raw["b"][0]))
    assert by_site["b"]["auc"] == pytest.approx(float(oracle)) and report.metrics["auc"] > 0


def test_a_servers_report_is_a_table_too():
    state = fs.Server().initialize(fs.ModelWeights([np.zeros(1)]))
    sent = [update([np.ones(1)], 3, client_id=("a", 1)), update([np.full(1, np.nan)], 4, (), "b")]
    table = fs.Server().next(state, sent)[1].to_dataframe()
    assert table["rows"].to_dict() == {("a", 1): 3, "b": 4} and "NaN" in table["dropped"]["b"]


@on_tensorflow
@pytest.mark.parametrize("mode", ["int", "tf_idf"])
def test_a_model_may_begin_with_text_vectorization(mode):
    from tensorflow import constant

    texts, labels = np.array(["a b", "b c d", "é", "d a a"] * 3), np.arange(12) % 3
    words = layers.TextVectorization(output_mode=mode)
    words.adapt(texts)
    body = [layers.Embedding(8, 3), layers.GlobalAveragePooling1D()] if mode == "int" else []
    model = sequential((1,), words, *body, layers.Dense(3), dtype="string")
    raw = {0: (constant(texts[:, None]), constant(labels))}
    sim = simulation(model, {0: (texts, labels)}, client=IN_ORDER)
    state = sim.next(sim.initialize())[0]
    assert_close(state.model.trainable, fit_each(model, raw)[0][0])
    state.model.assign_weights_to(model)
    assert_close(sim.predict(state, ["a d"]), model.predict(constant([["a d"]]), verbose=0))


def test_a_keras_optimizer_is_named_with_its_equivalent():
    model = mlp()
    model.compile(keras.optimizers.Adam(0.003), LOGITS)
    first_line = repr(simulation(model, clients([5])).plan).splitlines()[0]
    assert "use SGD(learning_rate=0.1" in first_line and "compiled Adam" in first_line
    with pytest.raises(TypeError, match=r"write fs.optimizers.sgd\(0.05, momentum=0.9\)$"):
        fs.Client(keras.optimizers.SGD(0.05, 0.9))
    with pytest.raises(TypeError, match=r"fs.optimizers.adam\(0.003, beta_1=0.9, beta_2=0.999"):
        fs.Server(optimizer=model.optimizer)


def test_select_chooses_each_cohort_after_the_last_round_is_known(tmp_path):
    seen = [[0, 1]]

    def select(round_num, ids, rng):
        assert ids == (0, 1, 3, 4)
        return rng.permutation([client for client in ids if client not in seen[-1]])

    def note(state, report):
        seen.append(sorted(report.client_metrics))

    sim = simulation(mlp(), clients([5, 5, 0, 5, 5]), select=select)
    sim.run(sim.initialize(), 3, on_round=note)
    assert seen == [[0, 1], [3, 4]] * 2 and sim.plan.chunk_size == 2
    for turn, rounds in ((lambda *_: [0], 1), (lambda *_: [1], 2)):
        sim = simulation(mlp(), clients([5, 5]), select=turn)
        with pytest.raises(ValueError, match="another select") if rounds > 1 else np.errstate():
            sim.run(sim.initialize(), rounds, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="secret cohort"):
        private = fs.Server(fs.aggregators.private_mean(1.0, 1.0, 1))
        simulation(mlp(), clients([5]), select=select, server=private)


def test_a_swap_discards_the_copies_that_would_hide_it():
    sim = simulation(mlp(), clients([5]))
    state = sim.fine_tune(first := sim.initialize())
    swapped = fs.state_with_new_model_weights(state, first.model.trainable, [])
    assert_close(sim.weights_for(swapped, 0), first.model)
