"""Our aggregation factories beside TFF's mean. Runs in the environment that has TFF."""

import functools
from typing import Any

import numpy as np
import tensorflow_federated as tff

import fedstate as fs
import fedstate.tff
from benchmarks.aggregation import RULES
from benchmarks.simulators import with_tff  # noqa: F401  It ends TFF's worker at exit.
from benchmarks.timing import median_ms, print_table, seconds
from benchmarks.workloads import DENSE_MODELS, dense_shapes, random_updates

MLP: list[tuple[int, ...]] = [(784, 200), (200,), (200, 200), (200,), (200, 10), (10,)]


def time_ms(factory: Any, shapes: list[tuple[int, ...]], clients: int) -> float:
    values = random_updates(shapes, clients)
    process = factory.create(fedstate.tff.type_of(values[0]), tff.TensorType(np.float32))
    call = functools.partial(process.next, process.initialize(), values, [1.0] * clients)
    call()
    first = 1e3 * seconds(call)
    return first if first > 2000 else median_ms(call, 1)


rules = map(fedstate.tff.aggregation_factory, (fs.aggregators.mean(), fs.aggregators.median()))
factories = [tff.aggregators.MeanFactory(), *rules]
cases: list[tuple[str, list[tuple[int, ...]], int]] = [("mlp", MLP, 10), ("mlp", MLP, 100)]
cases += [("10,000 values", [(100, 100)], clients) for clients in (10, 100, 400, 1000)]
print_table(
    ["Model", "Clients", "MeanFactory, ms", "Our mean, ms", "Our median, ms"],
    [[name, n, *(time_ms(f, shapes, n) for f in factories)] for name, shapes, n in cases],
)

shapes = [dense_shapes(*model) for model in DENSE_MODELS.values()]
every = {"MeanFactory": factories[0]}
every |= {name: fedstate.tff.aggregation_factory(rule) for name, rule in RULES.items()}
# TFF takes a minute to carry the largest models, so those get the first three rows only.
rows = [
    [name, *(time_ms(factory, each, 16) for each in (shapes if row < 3 else shapes[:3]))]
    for row, (name, factory) in enumerate(every.items())
]
print_table(["16 clients, in ms", *DENSE_MODELS], [[*row, None, None][:6] for row in rows])
