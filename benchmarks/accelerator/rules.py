"""Times rules on 32 stacked ResNet-18 updates that lie on the device, and prints lines of JSON.

python -m benchmarks.accelerator.rules fedstate|fedstate_torch|torch DEVICE small|full RULE ...
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Mapping

import numpy as np

from benchmarks.timing import median_ms, print_result, seconds
from benchmarks.workloads import resnet18_shapes

_UPDATES, _BYZANTINE = 32, 3
# The device that is really used, and a call for each rule that waits for its result.
Calls = tuple[str, Mapping[str, Callable[[], object]]]


def _ours(framework: str, device: str, stacked: list[np.ndarray]) -> Calls:
    """By default on Keras's framework."""
    import fedstate as fs
    from benchmarks.aggregation import RULES
    from fedstate.backends.compiled import CompiledBackend

    ops = fs.backends.named(framework or importlib.import_module("keras").backend.backend())
    assert isinstance(ops, CompiledBackend)
    updates = fs.Stacked([ops.place(leaf, ops.devices(device)[0]) for leaf in stacked])
    # `aggregate` reads whether its result is finite, so it returns only when that is there.
    return device, {
        name: functools.partial(fs.aggregate, updates, None, rule) for name, rule in RULES.items()
    }


def _torch(device: str, stacked: list[np.ndarray]) -> Calls:
    """The plain formulas on one matrix, which is the form that suits PyTorch best."""
    import torch

    has_gpu = device == "gpu" and torch.cuda.is_available()
    flat = np.concatenate([leaf.reshape(_UPDATES, -1) for leaf in stacked], 1)
    matrix = torch.from_numpy(flat).to("cuda" if has_gpu else "cpu")

    def krum() -> float:
        nearest = (
            torch.cdist(matrix, matrix).square().sort().values[:, 1 : _UPDATES - _BYZANTINE - 1]
        )
        return float(matrix[nearest.sum(1).argmin()].clone()[0])

    return "gpu" if has_gpu else "cpu", {
        "mean": lambda: float(matrix.mean(0)[0]),
        "median": lambda: float(matrix.median(0).values[0]),
        "krum": krum,
    }


def main(library: str, device: str, size: str, *rules: str) -> None:
    rng, shapes = np.random.default_rng(0), resnet18_shapes()[: 3 if size == "small" else None]
    stacked = [rng.random((_UPDATES, *shape), np.float32) for shape in shapes]
    framework = library.partition("_")[2]
    used, calls = (
        _torch(device, stacked) if library == "torch" else _ours(framework, device, stacked)
    )
    for rule in rules:
        first = seconds(calls[rule])
        print_result(device=used, first_s=first, ms=median_ms(calls[rule], budget=0.5))


if __name__ == "__main__":
    main(*sys.argv[1:])
