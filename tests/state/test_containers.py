import copy
import pickle

import keras
import numpy as np
import pytest
from support import FRAMEWORKS, assert_identical, python

import fedstate as fs


def make_model(outputs=2):
    layers = keras.layers
    body = [
        layers.Dense(4),
        layers.BatchNormalization(),
        layers.Dropout(0.5),
        layers.Dense(outputs),
    ]
    return keras.Sequential([keras.Input((3,)), *body])


def test_weights_move_between_models():
    source, target = make_model(), make_model()
    weights = fs.ModelWeights.from_model(source)
    assert (len(weights.trainable), len(weights.non_trainable)) == (6, 2)
    weights.assign_weights_to(target)
    assert_identical(target.get_weights(), source.get_weights())


def test_training_a_model_changes_no_copy_of_its_weights(kind):
    model = make_model()
    expected = fs.ModelWeights.from_model(model)
    state = fs.ServerState(
        fs.ModelWeights(*kind.nest((expected.trainable, expected.non_trainable)))
    )
    state.model.assign_weights_to(model)
    variables = list(model.trainable_weights), list(model.non_trainable_weights)
    states = [
        state,
        fs.state_with_new_model_weights(state, *variables),
        fs.ServerState(fs.ModelWeights(*variables)),
    ]
    kept = copy.deepcopy(expected)
    model.compile("sgd", "mse", metrics=["mae"])
    model.fit(np.random.default_rng(0).random((8, 3)), np.ones((8, 2)), verbose=0)
    for found in (expected, *(state.model for state in states)):
        assert_identical(found, kept)
    assert len(fs.ModelWeights.from_model(model).non_trainable) == 2


def test_a_failed_assignment_changes_no_variable():
    model = make_model(outputs=5)
    before = model.get_weights()
    with pytest.raises(fs.WeightMismatchError, match=r"trainable\[5\]"):
        fs.ModelWeights.from_model(make_model()).assign_weights_to(model)
    assert_identical(model.get_weights(), before)


def test_get_weights_is_explained():
    model = make_model()
    state = fs.ServerState(fs.ModelWeights.from_model(model))
    with pytest.raises(fs.WeightMismatchError, match="trainable and non-trainable"):
        fs.state_with_new_model_weights(state, model.get_weights(), [])
    with pytest.raises(fs.WeightMismatchError, match="trainable and non-trainable"):
        fs.Server().next(state, [fs.ClientUpdate(model.get_weights(), 1)])


def test_an_unbuilt_model_is_refused():
    with pytest.raises(ValueError, match="no weights yet"):
        fs.ModelWeights.from_model(keras.Sequential([keras.layers.Dense(1)]))


def test_a_state_prints_as_a_summary():
    state = fs.ServerState(fs.ModelWeights([np.full((50, 100), 0.123, "f4")], [3]), round_num=7)
    assert repr(state) == (
        "ServerState(round_num=7, model=ModelWeights(trainable=<1 leaf: 5,000 float32>, "
        "non_trainable=<1 leaf: 1 int64>), optimizer_state=(), delta_aggregate_state=(), "
        "model_broadcast_state=())"
    )


def test_a_state_can_go_to_another_process():
    state = fs.Server(optimizer=fs.optimizers.adam(1)).initialize(fs.ModelWeights([np.ones(2)]))
    assert_identical(pickle.loads(pickle.dumps(state)), state)


@pytest.mark.parametrize("name", FRAMEWORKS)
@pytest.mark.parametrize("is_first", [False, True])
def test_states_pass_through_compilers_whichever_was_imported_first(name, is_first):
    printed = python(f"""
        {f"import {name}" if is_first else ""}
        import numpy as np, fedstate as fs
        state = fs.ServerState(fs.ModelWeights({{"w": np.ones(2, "f4")}}, [np.int32(3)]))
        import {name} as framework

        def double(state):
            trainable = {{"w": state.model.trainable["w"] * 2}}
            return fs.state_with_new_model_weights(state, trainable, state.model.non_trainable)

        state = framework.{"jit" if name == "jax" else "function"}(double)(state)
        state, _ = fs.Server().next(state, [fs.ClientUpdate(state.model, 1)])
        print(type(state).__name__, np.asarray(state.model.trainable["w"]), int(state.round_num))
    """)
    assert printed.strip() == "ServerState [2. 2.] 1"


def test_numpy_work_imports_no_framework():
    printed = python("""
        import sys, numpy as np, fedstate as fs
        state = fs.Server().initialize(fs.ModelWeights([np.ones(2)]))
        fs.Server().next(state, [fs.ClientUpdate(state.model, 1)])
        print([x for x in ("tensorflow", "jax", "keras", "scipy.stats") if x in sys.modules])
    """)
    assert printed.strip() == "[]"
