"""The workloads' models in PyTorch."""

import itertools
from typing import Any

import torch
from torch import nn

from benchmarks.workloads import (
    CHARACTERS,
    CLASSES,
    LORA_RANK,
    MOBILE_BLOCKS,
    RESNET_BLOCKS,
    SENSOR_WIDTHS,
    VGG_WIDTHS,
)


def _normalised(inputs: int, width: int, size: int, stride: int) -> Any:
    convolution = nn.Conv2d(inputs, width, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(2, width))


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        first, second = _normalised(inputs, width, 3, stride), _normalised(width, width, 3, 1)
        self.body = nn.Sequential(first, nn.ReLU(), second)
        self.shortcut = nn.Identity() if stride == 1 else _normalised(inputs, width, 1, stride)

    def forward(self, x: Any) -> Any:
        return torch.relu(self.body(x) + self.shortcut(x))


class _Adapted(nn.Module):
    """A linear layer with LoRA's two factors."""

    def __init__(self, frozen: Any) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, LORA_RANK, bias=False)
        self.up = nn.Linear(LORA_RANK, frozen.out_features, bias=False)

    def forward(self, x: Any) -> Any:
        return self.frozen(x) + self.up(self.down(x))


def _mobile() -> list[Any]:
    def normalised(inputs: int, width: int, size: int, stride: int, groups: int) -> list[Any]:
        convolution = nn.Conv2d(inputs, width, size, stride, size // 2, groups=groups, bias=False)
        return [convolution, nn.BatchNorm2d(width), nn.ReLU()]

    body, inputs = normalised(3, 16, 3, 1, 1), 16
    for width, stride in MOBILE_BLOCKS:
        body += [
            *normalised(inputs, inputs, 3, stride, inputs),
            *normalised(inputs, width, 1, 1, 1),
        ]
        inputs = width
    return [*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, CLASSES)]


class Module(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        if name == "mlp":
            body = [nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
            self.layers = nn.Sequential(*body, nn.Linear(200, CLASSES))
        elif name == "cnn":
            body = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU()]
            body += [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12544, 128), nn.ReLU()]
            self.layers = nn.Sequential(*body, nn.Linear(128, CLASSES))
        elif name == "resnet":
            widths = [64, *(width for width, _ in RESNET_BLOCKS)]
            blocks = [_Block(a, *block) for a, block in zip(widths, RESNET_BLOCKS, strict=False)]
            body = [_normalised(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *blocks]
            body += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
            self.layers = nn.Sequential(*body, nn.Linear(512, CLASSES))
        elif name == "vgg":
            body = []
            for inputs, width in itertools.pairwise([3, *VGG_WIDTHS]):
                body += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
            self.layers = nn.Sequential(*body, nn.Flatten(), nn.Linear(512, CLASSES))
        elif name == "mobile":
            self.layers = nn.Sequential(*_mobile())
        elif name == "sensor":
            body = []
            for inputs, width in itertools.pairwise([9, *SENSOR_WIDTHS]):
                body += [nn.Conv1d(inputs, width, 5), nn.ReLU(), nn.MaxPool1d(2)]
            body += [nn.AdaptiveAvgPool1d(1), nn.Flatten()]
            self.layers = nn.Sequential(*body, nn.Linear(SENSOR_WIDTHS[-1], CLASSES))
        elif name in ("transformer", "lora"):
            blocks = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in "ab"]
            body = nn.Sequential(nn.Embedding(CHARACTERS, 128), *blocks).requires_grad_(
                name != "lora"
            )
            for block in blocks if name == "lora" else ():
                block.linear1, block.linear2 = _Adapted(block.linear1), _Adapted(block.linear2)
            self.layers = nn.Sequential(*body, nn.Linear(128, CHARACTERS))
        else:
            cells = getattr(nn, name.upper())(8, 256, num_layers=2, batch_first=True)
            self.layers = nn.Sequential(nn.Embedding(CHARACTERS, 8), cells)
            self.head = nn.Linear(256, CHARACTERS)

    def forward(self, x: Any) -> Any:
        outputs = self.layers(x.movedim(-1, 1) if x.ndim > 2 else x)
        return self.head(outputs[0]) if hasattr(self, "head") else outputs
