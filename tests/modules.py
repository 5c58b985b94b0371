"""Small PyTorch modules and data, and the usual training loop as the oracle for a round."""

import copy

import numpy as np
import optree
import torch
from torch import nn

import fedstate as fs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IN_ORDER = fs.Client(fs.optimizers.sgd(0.1), batch_size=10, shuffle=False)
CROSS_ENTROPY = nn.CrossEntropyLoss()
# A GPU would round the factors of convolutions.
torch.backends.cudnn.allow_tf32 = False


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), *middle, nn.Linear(6, 3))


def clients(sizes, shape=(4,), seed=0):
    """Float64 features and int64 labels, as NumPy gives them."""
    rng = np.random.default_rng(seed)
    return {i: (rng.normal(size=(n, *shape)), rng.integers(0, 3, n)) for i, n in enumerate(sizes)}


def simulation(module, raw, loss=CROSS_ENTROPY, client=IN_ORDER, **options):
    return fs.Simulation(module, loss, fs.FederatedData.from_clients(raw), client=client, **options)


def tensors(nest):
    def tensor(array):
        return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None)

    return optree.tree_map(tensor, nest)


def usual_round(module, raw, loss=CROSS_ENTROPY, epochs=1, **sgd):
    """The weighted mean of each client's `state_dict` after the usual loop, and each one's loss."""
    trained, losses = [], {}
    for client, rows in raw.items():
        own, (x, y), total = copy.deepcopy(module).train(), tensors(rows), 0.0
        optimizer = torch.optim.SGD(own.parameters(), 0.1, **sgd)
        for start in [*range(0, len(y), 10)] * epochs:
            batch, labels = optree.tree_map(lambda a, start=start: a[start : start + 10], (x, y))
            value = loss(own(**batch) if isinstance(batch, dict) else own(batch), labels)
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
            total += value.item() * len(labels)
        trained.append(own.state_dict())
        losses[client] = total / len(y) / epochs
    sizes = [len(y) for _, y in raw.values()]
    mean = {k: np.average([one[k].numpy() for one in trained], 0, sizes) for k in trained[0]}
    return {
        k: x if trained[0][k].is_floating_point() else np.rint(x) for k, x in mean.items()
    }, losses


def by_name(weights):
    return {name: weights[name] for name in weights.names}
