"""A simulated round of a module equals the usual loop on each client, on the best device."""

import copy

import numpy as np
import pytest
import torch
from modules import (
    CROSS_ENTROPY,
    DEVICE,
    IN_ORDER,
    by_name,
    clients,
    mlp,
    simulation,
    tensors,
    usual_round,
)
from support import assert_close, assert_identical
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

import fedstate as fs

UNEVEN, EVEN = [23, 10, 7, 35], [20] * 4
PLANS = {
    "own": fs.Plan(),
    "apart": fs.Plan(vectorize=False),
    "on the device": fs.Plan(aggregate="device", chunk_size=3),
    "debugging": fs.Plan(compile="none"),
}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.head = nn.LSTM(2, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.cells(x)[0][:, -1])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.second.weight, self.unused = self.first.weight, nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh()))


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if x.sum() > 0 else 1)


class Centring(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


def frozen():
    module = mlp()
    module[0].requires_grad_(False)
    return module


def cnn():
    body = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*body, nn.Linear(12, 3))


def attention():
    block = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    return nn.Sequential(block, nn.Flatten(), nn.Linear(12, 3))


MODULES = {
    "mlp": (mlp, (4,)),
    "BatchNorm": (lambda: mlp(nn.BatchNorm1d(6)), (4,)),
    "cumulative BatchNorm": (lambda: mlp(nn.BatchNorm1d(6, momentum=None)), (4,)),
    "cnn": (cnn, (2, 6, 6)),
    "lstm": (Recurrent, (5, 2)),
    "attention": (attention, (3, 4)),
    "tied": (Tied, (4,)),
    "frozen": (frozen, (4,)),
    "branching": (lambda: Branching(4, 3), (4,)),
    "centring": (lambda: Centring(4, 3), (4,)),
}


def check(module, raw, loss=CROSS_ENTROPY, oracle=None, **options):
    before = copy.deepcopy(module.state_dict())
    sim = simulation(module, raw, loss, **options)
    state, report = sim.next(sim.initialize())
    expected, losses = usual_round(module, raw, **{"loss": loss, **(oracle or {})})
    assert_close(by_name(state.model), {k: expected[k] for k in state.model.names}, 1e-4)
    assert {k: x["loss"] for k, x in report.client_metrics.items()} == pytest.approx(losses, 1e-4)
    assert_identical(module.state_dict(), before)
    assert {x.device.type for x in by_name(state.model).values()} == {DEVICE}
    return sim


@pytest.mark.parametrize("sizes", [UNEVEN, EVEN], ids=["uneven", "even"])
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("name", MODULES)
def test_a_round_is_the_mean_of_the_usual_loop(name, plan, sizes):
    torch.manual_seed(0)
    build, shape = MODULES[name]
    check(build(), clients(sizes, shape), plan=PLANS[plan])


@pytest.mark.parametrize("name", ["mlp", "cnn", "tied"])
def test_side_by_side_over_several_rounds(name):
    torch.manual_seed(0)
    build, shape = MODULES[name]
    module, raw = build(), clients(EVEN, shape)
    sim = simulation(module, raw, plan=fs.Plan(vectorize=True))
    first = sim.initialize()
    state, kept = sim.run(first, 3)[0], sim.next(first)[0]
    for number in range(3):
        mean = usual_round(module, raw)[0]
        module.load_state_dict({k: torch.tensor(x) for k, x in mean.items()})
        if not number:
            assert_close(kept.model, fs.ModelWeights.from_model(module), 1e-4)
    assert_close(state.model, fs.ModelWeights.from_model(module), 1e-4)


def test_the_plan_says_why_clients_are_apart():
    assert simulation(mlp(), clients(UNEVEN)).plan.vectorize
    assert "recurrent" in simulation(Recurrent(), clients(EVEN, (5, 2))).plan.reasons["vectorize"]
    assert "vmap" in simulation(Branching(4, 3), clients(EVEN)).plan.reasons["vectorize"]


@pytest.mark.parametrize("vectorize", [True, False])
def test_momentum_and_weight_decay_are_pytorchs(vectorize):
    sgd = {"momentum": 0.9, "nesterov": True, "weight_decay": 0.05}
    client = fs.Client(fs.optimizers.sgd(0.1, **sgd), 10, 2, False)
    plan = fs.Plan(vectorize=vectorize)
    check(mlp(), clients(UNEVEN), oracle={"epochs": 2, **sgd}, client=client, plan=plan)


LOSSES = {
    "weighted": nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.5]), label_smoothing=0.1),
    "ignoring": nn.CrossEntropyLoss(ignore_index=1),
    "summed": nn.CrossEntropyLoss(reduction="sum"),
    "functional": functional.cross_entropy,
    "own": lambda scores, y: functional.multi_margin_loss(scores, y) + scores.std(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_padding_reaches_no_loss(name):
    check(mlp(), clients(UNEVEN), LOSSES[name])


@pytest.mark.parametrize("loss", [nn.MSELoss(), nn.BCEWithLogitsLoss()], ids=repr)
def test_one_output_meets_flat_labels_without_broadcasting(loss):
    raw = {i: (x, y % 2) for i, (x, y) in clients(UNEVEN).items()}
    oracle = {"loss": lambda scores, y: loss(scores[:, 0], y.float())}
    check(nn.Linear(4, 1), raw, loss, oracle)


def test_a_dict_gives_keyword_arguments():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.body = nn.Embedding(3, 4), mlp()

        def forward(self, token, size):
            return self.body(self.tokens(token) + size)

    check(
        Two(),
        {i: ({"size": x, "token": y[::-1].copy()}, y) for i, (x, y) in clients(UNEVEN).items()},
    )


def test_a_last_batch_of_one_row_passes_batchnorm():
    sim = simulation(mlp(nn.BatchNorm1d(6)), clients([11, 21]))
    state, report = sim.next(sim.initialize())
    assert not report.dropped and state.model["2.running_var"].min() > 0


@pytest.mark.parametrize("layer", [nn.Dropout, nn.AlphaDropout])
def test_dropout_follows_the_seed_and_leaves_the_global_generator(layer):
    module, same = mlp(layer(0.5)), dict.fromkeys(range(3), clients([20])[0])
    before, results = torch.get_rng_state(), []
    for options in ({}, {"plan": fs.Plan(vectorize=False, chunk_size=1)}, {"seed": 1}):
        sim = simulation(module, same, **options)
        results.append(sim.next(sim.initialize()))
    assert_close(results[0][0], results[1][0])
    losses = [x["loss"] for _, report in results[1:] for x in report.client_metrics.values()]
    assert len(set(losses)) == 6 and torch.equal(before, torch.get_rng_state())


def test_dropout_keeps_its_share_and_the_mean():
    module = nn.Sequential(nn.Dropout(0.25), nn.Linear(1000, 1, bias=False))
    nn.init.constant_(module[1].weight, 1e-3)
    raw = dict.fromkeys(range(2), (np.ones((10, 1000)), np.zeros(10)))
    sim = simulation(module, raw, nn.L1Loss())
    assert sim.next(sim.initialize())[1].metrics["loss"] == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_computes_in_half_precision_and_keeps_float32_weights(dtype):
    module, raw = mlp(), clients(UNEVEN)
    with torch.autocast(DEVICE, dtype):
        sim = simulation(module, raw)
    found, expected = by_name(sim.next(sim.initialize())[0].model), usual_round(module, raw)[0]
    assert_close(found, expected, 5e-3)
    assert found["0.weight"].dtype == torch.float32
    assert np.abs(found["0.weight"].cpu().numpy() - expected["0.weight"]).max() > 1e-6


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 2e-2), (torch.float64, 1e-6)])
def test_a_module_keeps_its_dtype(dtype, tolerance):
    sim = simulation(mlp().to(dtype), clients(UNEVEN))
    found = by_name(sim.next(sim.initialize())[0].model)
    assert_close(found, usual_round(mlp(), clients(UNEVEN))[0], tolerance)
    assert {x.dtype for x in found.values()} == {dtype}


def test_evaluation_is_in_inference_mode():
    def margin(scores, y):
        return scores.amax(1) - scores.amin(1)

    module, raw = mlp(nn.Dropout(0.5), nn.BatchNorm1d(6)), clients(UNEVEN)
    sim = simulation(module, raw, metrics=["accuracy", margin])
    state = sim.next(sim.initialize())[0]
    state.model.assign_weights_to(module)
    x, y = tensors(rows := clients([77], seed=1)[0])
    scores = module.eval()(x).detach()
    expected = {
        "loss": CROSS_ENTROPY(scores, y).item(),
        "accuracy": (scores.argmax(1) == y).float().mean().item(),
        "margin": margin(scores, y).mean().item(),
    }
    assert sim.evaluate(state, rows) == pytest.approx(expected, 1e-4)
    assert_close(sim.predict(state, rows[0]), scores, 1e-4)


def test_data_sets_and_loaders_are_clients():
    raw = clients(UNEVEN)
    sets = [TensorDataset(*tensors(rows)) for rows in raw.values()]

    class Plain(torch.utils.data.Dataset):
        def __len__(self):
            return len(sets[3])

        def __getitem__(self, row):
            return sets[3][row][0], int(sets[3][row][1])

    loader = DataLoader(sets[2], 4, shuffle=True, drop_last=True)
    data = fs.FederatedData.from_clients([sets[0], Subset(sets[1], range(10)), loader, Plain()])
    assert_close([data[i] for i in raw], list(raw.values()))


def test_a_wrong_label_and_a_missing_value_are_named():
    raw = clients(UNEVEN)
    raw[1][1][4] = 3
    with pytest.raises(ValueError, match=r"row 4 of client 1, y has the label 3.*0 to 2"):
        simulation(mlp(), raw)
    raw = clients(UNEVEN)
    raw[2][0][5, 1] = np.nan
    with pytest.raises(ValueError, match="row 5 of client 2, column 1 of x is NaN"):
        simulation(mlp(), raw)


def test_a_run_resumes_and_refuses_another_module(tmp_path):
    def run(module, rounds, **options):
        server = fs.Server(optimizer=fs.optimizers.adam(0.05))
        sim = simulation(module, clients(UNEVEN), server=server, personal=nn.BatchNorm1d)
        return sim.run(sim.initialize(), rounds, **options)

    def build(share=0.2):
        return mlp(nn.Dropout(share), nn.BatchNorm1d(6))

    run(build(), 2, checkpoint_dir=tmp_path)
    state, history = run(build(), 4, checkpoint_dir=tmp_path)
    assert_close(state, run(build(), 4)[0])
    assert history["round"] == [1, 2, 3, 4] and state.model["0.weight"].device.type == DEVICE
    with pytest.raises(ValueError, match="another model"):
        run(build(0.3), 5, checkpoint_dir=tmp_path)


def test_fine_tuning_gives_each_client_the_usual_loop():
    module, raw = mlp(), clients(UNEVEN)
    sim = simulation(module, raw)
    state = sim.fine_tune(sim.initialize(), IN_ORDER)
    assert_close(by_name(sim.weights_for(state, 3)), usual_round(module, {3: raw[3]})[0])
