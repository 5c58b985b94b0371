"""An open round under many threads, the codecs, and the privacy accountant."""

from __future__ import annotations

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np

import fedstate as fs
from benchmarks.aggregation import peak_mb
from benchmarks.timing import median_ms, print_table, seconds
from benchmarks.workloads import dense_shapes, random_updates, resnet18_shapes
from fedstate.privacy.epsilon import Rounds, epsilon_of


def run() -> None:
    _open_round()
    _codecs()
    _accounting()


def _open_round() -> None:
    """1,000 updates of 4 MB, from a pool too large for the cache. Every tenth is malformed."""
    pool = random_updates([(1000, 1000)], 100)
    server = fs.Server(on_mismatch="drop")
    state = attrs.evolve(server.initialize(fs.ModelWeights(pool[0])), round_num=5)
    message, delta = fs.compression.quantize().encode(pool[0]), fs.ClientUpdate.from_delta
    faults = itertools.cycle(
        [
            delta(pool[0], -1),
            delta([pool[0][0][1:]], 1),
            delta([pool[0][0] * np.nan], 1),
            delta(pool[0], 1, base_round=6),
            delta(pool[0], 1, base_round=4),
            fs.ClientUpdate(fs.ModelWeights(pool[0]), 1, base_round=4),
            delta(message[:-1], 1),
            delta(message * 2, 1),
            delta(fs.compression.quantize().encode([np.ones(3)]), 1),
        ]
    )
    kinds = (delta(pool[i % 100], 1) if i % 10 else next(faults) for i in range(1000))
    updates = [attrs.evolve(update, client_id=i) for i, update in enumerate(kinds)]

    def threaded() -> fs.ServerState:
        current = server.open(state)
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(current.add, updates))
        new, report = current.close()
        assert set(report.dropped) == set(range(0, 1000, 10))
        return new

    def streamed() -> fs.ServerState:
        return server.next(state, (x for i, x in enumerate(updates) if i % 10))[0]

    np.testing.assert_allclose(*(x().model.trainable[0] for x in (threaded, streamed)), 1e-4)  # type: ignore[call-overload]
    calls = {"open round, 16 threads": threaded, "Server.next, the sound ones": streamed}
    rows = [[name, median_ms(call), peak_mb(call)] for name, call in calls.items()]
    print_table(["1,000 updates of 4 MB", "ms", "Extra memory, MB"], rows)


def _codecs() -> None:
    rng, rows, codecs = np.random.default_rng(0), [], fs.compression
    for label, shapes in (("ResNet-18", resnet18_shapes()), ("600 leaves", dense_shapes(300, 60))):
        delta = [rng.standard_normal(shape, np.float32) for shape in shapes]
        size = sum(leaf.nbytes for leaf in delta)
        for codec in (
            codecs.quantize(8),
            codecs.quantize(4),
            codecs.top_k(0.01),
            codecs.top_k(0.1),
        ):
            message = codec.encode(delta)
            calls = (
                functools.partial(codec.encode, delta),
                functools.partial(codecs.decode, message, delta),
            )
            speeds = [size / 1e6 / median_ms(call, 0.5) for call in calls]
            rows.append([label, repr(codec), len(message) / size, *speeds])
    print_table(["Delta", "Codec", "Share of bytes", "Encode, GB/s", "Decode, GB/s"], rows)


def _accounting() -> None:
    rows = []
    epsilon_of([], 1e-5)  # It imports the library.
    for rate in (1.0, 0.1, 0.01, 0.001):
        multiplier: list[float] = []
        finding = seconds(
            lambda rate=rate, found=multiplier: found.append(  # type: ignore[misc]
                fs.aggregators.noise_multiplier_for(3, 1e-5, rounds=1000, sampling_rate=rate)
            )
        )
        each = [Rounds(multiplier[0], rate, number) for number in range(1, 1001)]
        column = sum(seconds(functools.partial(epsilon_of, [x], 1e-5)) for x in each)
        rows.append([rate, multiplier[0], finding, column])
    print_table(["Sampling rate", "Multiplier", "Finding it, s", "Epsilon of a round, ms"], rows)
