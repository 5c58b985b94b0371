"""Tensors and modules in the state, the swap, rules, checkpoints and messages."""

import copy

import numpy as np
import pytest
import torch
from modules import DEVICE, by_name, mlp
from support import as_numpy, assert_close, assert_identical, python
from torch import nn

import fedstate as fs
from fedstate import aggregators as a


def filled(value, module=None):
    module = (module or mlp(nn.BatchNorm1d(6))).to(DEVICE)
    for tensor in module.state_dict().values():
        tensor.fill_(value)
    return module


def tied(value):
    module = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    module[1].weight = module[0].weight
    return filled(value, module)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("rule, expected", [(a.mean(), 3), (a.median(), 2)], ids=repr)
def test_state_dicts_give_one_that_loads(rule, expected, dtype):
    modules = [filled(value).to(dtype) for value in (1, 2, 6)]
    result = fs.aggregate([x.state_dict(keep_vars=True) for x in modules], None, rule)
    assert list(result) == list(modules[0].state_dict())
    assert all(x.device.type == DEVICE and not x.requires_grad for x in result.values())
    assert_identical(result, filled(expected).to(dtype).state_dict())
    modules[0].load_state_dict(result)


def test_a_state_does_not_follow_its_module():
    module = filled(1)
    states = [
        fs.ServerState(fs.ModelWeights(module.state_dict())),
        fs.ServerState(fs.ModelWeights(list(module.parameters()))),
        fs.Server().initialize(fs.ModelWeights.from_model(module)),
    ]
    states[2].model.assign_weights_to(module)
    filled(2, module)
    assert all((x == 1).all() for state in states for x in by_name(state.model).values())


def test_state_dicts_of_one_module_are_refused():
    module = filled(1)
    with pytest.raises(ValueError, match=r"share their tensors' memory.*Copy each"):
        fs.aggregate([filled(value, module).state_dict() for value in (1, 3)])
    stream = (filled(value, module).state_dict() for value in (1, 3))
    assert_identical(fs.aggregate(stream), filled(2).state_dict())


def test_buffers_never_pass_the_optimizer():
    server = fs.Server(optimizer=fs.optimizers.sgd(1.0, 0.9))
    state = server.initialize(fs.ModelWeights.from_model(filled(1)))
    for _ in range(2):
        state = server.next(state, [fs.ClientUpdate(filled(0.25).state_dict(), 1)])[0]
    assert_close([state.model["2.running_var"][0], state.model["2.weight"][0]], [0.25, -0.425])
    with pytest.raises(ValueError, match=r"running_var.*from_model"):
        server.initialize(fs.ModelWeights(filled(1).state_dict()))


def test_a_tied_weight_is_one_weight():
    assert fs.ModelWeights.from_model(tied(1)).names == ["0.weight"]
    clipped = fs.aggregate([tied(1).state_dict()], None, a.clipped(a.mean(), 1.0))
    assert_close(clipped, tied(0.5).state_dict())
    noised = fs.aggregate([tied(1).state_dict()], None, a.private_mean(1.0, 1.0, 1))
    assert torch.equal(noised["0.weight"], noised["1.weight"])


def test_weights_reach_their_names_or_nothing_is_set():
    source, target = mlp(nn.BatchNorm1d(6)), filled(0)
    source[0].requires_grad_(False)
    weights = fs.ModelWeights.from_model(source)
    assert weights.places.trainable == ("2.weight", "2.bias", "3.weight", "3.bias")
    weights.assign_weights_to(target, only=["3"])
    assert not target[0].weight.any() and torch.equal(target[3].bias.cpu(), source[3].bias)
    weights.assign_weights_to(target)
    assert_identical(target.state_dict(), source.state_dict())
    wider = filled(0)
    wider[3] = nn.Linear(6, 4)
    before = copy.deepcopy(wider.state_dict())
    with pytest.raises(fs.WeightMismatchError, match=r"'3.weight'.*shape"):
        weights.assign_weights_to(wider)
    assert_identical(wider.state_dict(), before)


def test_a_swap_keeps_tensors():
    state = fs.Server().initialize(fs.ModelWeights.from_model(filled(1)))
    new = fs.ModelWeights.from_model(filled(2))
    swapped = fs.state_with_new_model_weights(
        state, [*map(as_numpy, new.trainable)], new.non_trainable
    )
    assert_identical(swapped.model, new)
    assert {x.device.type for x in by_name(swapped.model).values()} == {DEVICE}


def test_a_checkpoint_opens_without_pytorch(tmp_path):
    server = fs.Server(optimizer=fs.optimizers.adam(0.1))
    state = server.initialize(fs.ModelWeights.from_model(filled(1.5).bfloat16()))
    fs.checkpoint.save(tmp_path / "state", state)
    loaded = fs.checkpoint.load(tmp_path / "state", like=state)
    assert_identical(loaded, state)
    assert loaded.model["0.bias"].device.type == DEVICE
    code = """
        import sys
        sys.modules["torch"] = None
        import fedstate as fs
        bias = fs.checkpoint.load(sys.argv[1]).model["3.bias"]
        print(bias.dtype, bias.astype(float).tolist())
    """
    assert python(code, tmp_path / "state") == "bfloat16 [1.5, 1.5, 1.5]\n"


def test_a_compressed_delta_of_tensors_moves_the_state():
    server, module = fs.Server(), filled(1, mlp())
    state = server.initialize(fs.ModelWeights.from_model(module))
    message = fs.compression.quantize(8).encode(dict(module.named_parameters()))
    current = server.open(state)
    assert current.add(fs.ClientUpdate.from_delta(message, 1)) is None
    weights = by_name(current.close()[0].model)
    assert_close(weights, dict(filled(2, mlp()).state_dict()))
    assert weights["0.bias"].device.type == DEVICE


def test_flower_learns_the_buffers_from_the_module():
    app = pytest.importorskip("flwr.app")
    from fedstate.flower import Strategy

    strategy = Strategy(fs.Server(optimizer=fs.optimizers.adam(0.1)), module := filled(1))
    strategy.initialize(app.ArrayRecord(module.state_dict()))
    assert set(strategy.state.model.non_trainable) == set(dict(module.named_buffers()))
    assert np.all(strategy.state.model["2.running_var"] == 1)
