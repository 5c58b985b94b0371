"""The models and data that are timed. The data is random: only its shape matters."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

POPULATION, CLASSES, CHARACTERS, RATE = 100, 10, 90, 0.05
VGG_WIDTHS = [64, 128, 256, 512, 512]
MOBILE_BLOCKS = [(32, 1), (64, 2), (64, 1), (128, 2), (128, 1), (256, 2)]
SENSOR_WIDTHS, LORA_RANK = [32, 64, 64], 4
RESNET_BLOCKS = [(64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)]


class Workload(NamedTuple):
    name: str
    cohort: int
    rows: int
    batch_size: int
    shape: tuple[int, ...]
    is_text: bool = False

    @property
    def steps(self) -> int:
        """Of one client in a round."""
        return -(-self.rows // self.batch_size)

    def clients(self) -> list[tuple[np.ndarray, np.ndarray]]:
        rng, shape = np.random.default_rng(0), (POPULATION, self.rows, *self.shape)
        if self.is_text:
            x, y = rng.integers(CHARACTERS, size=(2, *shape), dtype=np.int32)
        else:
            x, y = rng.random(shape, np.float32), rng.integers(CLASSES, size=shape[:2], dtype="i4")
        return list(zip(x, y, strict=True))

    def sample(self) -> np.ndarray:
        return np.random.default_rng().permutation(POPULATION)[: self.cohort]

    def keras_model(self, keras: Any) -> Any:
        layers = keras.layers
        if build := _FUNCTIONAL.get(self.name):
            inputs = keras.Input(self.shape)
            head = layers.Dense(CHARACTERS if self.is_text else CLASSES)
            model = keras.Model(inputs, head(build(layers, inputs)))
            for layer in model.layers[:-1] if self.name == "lora" else ():
                if isinstance(layer, layers.Dense):
                    layer.enable_lora(LORA_RANK)
                    layer.bias.trainable = False
                else:
                    layer.trainable = False
            return model
        if self.name == "mlp":
            body = [layers.Dense(200, "relu"), layers.Dense(200, "relu")]
        elif self.name == "cnn":
            body = [layers.Conv2D(width, 3, activation="relu") for width in (32, 64)]
            body += [layers.MaxPooling2D(), layers.Flatten(), layers.Dense(128, "relu")]
        elif self.name == "sensor":
            body = []
            for width in SENSOR_WIDTHS:
                body += [layers.Conv1D(width, 5, activation="relu"), layers.MaxPooling1D()]
            body += [layers.GlobalAveragePooling1D()]
        elif self.name == "vgg":
            body = []
            for width in VGG_WIDTHS:
                body += [
                    layers.Conv2D(width, 3, 1, "same", activation="relu"),
                    layers.MaxPooling2D(),
                ]
            body += [layers.Flatten()]
        else:
            body = [layers.Embedding(CHARACTERS, 8)]
            body += [getattr(layers, self.name.upper())(256, return_sequences=True) for _ in "ab"]
        head = layers.Dense(CHARACTERS if self.is_text else CLASSES)
        return keras.Sequential([keras.Input(self.shape), *body, head])


def _resnet(layers: Any, x: Any) -> Any:
    """ResNet-18 with GroupNorm, as Reddi et al. 2021 train on CIFAR-100."""

    def normalised(x: Any, width: int, size: int, stride: int) -> Any:
        return layers.GroupNormalization(2)(
            layers.Conv2D(width, size, stride, "same", use_bias=False)(x)
        )

    x = layers.MaxPooling2D(3, 2, "same")(layers.ReLU()(normalised(x, 64, 7, 2)))
    for width, stride in RESNET_BLOCKS:
        y = normalised(layers.ReLU()(normalised(x, width, 3, stride)), width, 3, 1)
        x = layers.ReLU()(layers.Add()([y, x if stride == 1 else normalised(x, width, 1, stride)]))
    return layers.GlobalAveragePooling2D()(x)


def _transformer(layers: Any, x: Any) -> Any:
    """Two encoder layers of width 128, with four heads."""
    x = layers.Embedding(CHARACTERS, 128)(x)
    for _ in range(2):
        x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(4, 32)(x, x)]))
        x = layers.LayerNormalization()(
            layers.Add()([x, layers.Dense(128)(layers.Dense(512, "relu")(x))])
        )
    return x


def _mobile(layers: Any, x: Any) -> Any:
    """Depthwise and pointwise convolutions with BatchNorm, as in MobileNet."""

    def normalised(layer: Any, x: Any) -> Any:
        return layers.ReLU()(layers.BatchNormalization()(layer(x)))

    x = normalised(layers.Conv2D(16, 3, 1, "same", use_bias=False), x)
    for width, stride in MOBILE_BLOCKS:
        x = normalised(layers.DepthwiseConv2D(3, stride, "same", use_bias=False), x)
        x = normalised(layers.Conv2D(width, 1, use_bias=False), x)
    return layers.GlobalAveragePooling2D()(x)


# "lora" is the transformer, frozen but for its head and adapters on its dense layers.
_FUNCTIONAL = {
    "resnet": _resnet,
    "transformer": _transformer,
    "lora": _transformer,
    "mobile": _mobile,
}

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("mlp", 10, 600, 10, (784,)),
        Workload("cnn", 50, 50, 10, (32, 32, 3)),
        Workload("lstm", 10, 32, 4, (80,), is_text=True),
        Workload("gru", 10, 32, 4, (80,), is_text=True),
        Workload("transformer", 10, 32, 4, (80,), is_text=True),
        Workload("resnet", 4, 40, 20, (32, 32, 3)),
        Workload("vgg", 6, 32, 8, (32, 32, 3)),
        Workload("mobile", 10, 48, 16, (32, 32, 3)),
        Workload("sensor", 20, 128, 16, (128, 9)),
        Workload("lora", 10, 32, 4, (80,), is_text=True),
    )
}


def resnet18_shapes() -> list[tuple[int, ...]]:
    """The 62 trainable leaves of ResNet-18: 11.7 million values."""
    kernels = [(7, 7, 3, 64), *[(3, 3, 64, 64)] * 4]
    for width in (128, 256, 512):
        kernels += [
            (3, 3, width // 2, width),
            (1, 1, width // 2, width),
            *[(3, 3, width, width)] * 3,
        ]
    normalised = [shape for kernel in kernels for shape in (kernel, kernel[3:], kernel[3:])]
    return [*normalised, (512, 1000), (1000,)]


# The number and the width of the dense layers. The names give their values and leaves.
DENSE_MODELS = {
    "330 in 6": (3, 10),
    "1M in 60": (30, 182),
    "1M in 4": (2, 707),
    "10M in 600": (300, 182),
    "10M in 4": (2, 2236),
}


def dense_shapes(layers: int, width: int) -> list[tuple[int, ...]]:
    return [(width, width), (width,)] * layers


def random_updates(shapes: list[tuple[int, ...]], clients: int) -> list[list[np.ndarray]]:
    rng = np.random.default_rng(0)
    return [[rng.random(shape, np.float32) for shape in shapes] for _ in range(clients)]


class Cohort(NamedTuple):
    """Random updates for the rules."""

    clients: int
    shapes: list[tuple[int, ...]]
    dtype: str = "float32"

    @property
    def byzantine(self) -> int:
        return max(self.clients // 10, 1)

    def updates(self) -> list[list[np.ndarray]]:
        updates = random_updates(self.shapes, self.clients)
        return [[leaf.astype(self.dtype, copy=False) for leaf in one] for one in updates]


COHORTS = {
    "32 x ResNet-18": Cohort(32, resnet18_shapes()),
    "5 x ResNet-18": Cohort(5, resnet18_shapes()),
    "100 x 1M values": Cohort(100, [(1000, 1000)]),
    "1,000 x 100k values": Cohort(1000, [(1000, 100)]),
    "32 x 600 small leaves": Cohort(32, dense_shapes(300, 30)),
    "32 x ResNet-18 in float16": Cohort(32, resnet18_shapes(), "float16"),
}
