"""From the `device` that a user names to the framework's own."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import warnings

from fedstate.backends import Device
from fedstate.backends.cluster import Cluster
from fedstate.backends.compiled import CompiledBackend

_EXTRAS = {("tensorflow", "gpu"): "cuda", ("jax", "gpu"): "jax-cuda", ("jax", "tpu"): "tpu"}


def find_devices(ops: CompiledBackend, wanted: Device) -> tuple[Device, Cluster | None]:
    """This process's first device, and the cluster if there are several."""
    is_strategy = hasattr(wanted, "num_replicas_in_sync")
    if not is_strategy:
        names = wanted if isinstance(wanted, (list, tuple)) else [wanted]
        devices = list(map(functools.partial(_find_device, ops), names))
        if len(set(devices)) != len(devices) or len(set(map(ops.device_kind, devices))) != 1:
            raise ValueError(f"device must list different devices of one kind, found {wanted!r}")
        if len(devices) == 1:
            return devices[0], None
    if ops.name == "torch":
        raise ValueError("a PyTorch module trains on one device")
    cluster: Cluster
    if ops.name == "jax":
        from fedstate.backends.jax.cluster import JaxCluster

        if is_strategy:
            raise ValueError(
                "Keras runs on JAX here: pass jax.devices(), not a TensorFlow strategy"
            )
        cluster = JaxCluster(devices)
    else:
        import tensorflow as tf

        from fedstate.backends.tensorflow.cluster import TensorFlowCluster

        cluster = TensorFlowCluster(
            wanted if is_strategy else tf.distribute.MirroredStrategy(devices)
        )
    return cluster.devices[0], cluster if cluster.size > 1 else None


def _find_device(ops: CompiledBackend, wanted: Device) -> Device:
    """The framework's device for None, "cpu", "gpu", "tpu", "gpu:1" or a device of its own."""
    if wanted is None:
        best = next(found for kind in ("tpu", "gpu", "cpu") for found in ops.devices(kind))
        if ops.device_kind(best) == "cpu" and (card := _unseen_card(ops)):
            message = f"training on the CPU. {card}{_advice(ops, 'gpu')} Or pass device='cpu'."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return best
    if hasattr(wanted, "platform") and ops.name == "jax":
        return wanted
    name = str(getattr(wanted, "name", wanted)).lower().rpartition("/")[2].removeprefix("device:")
    kind, _, index = name.replace("cuda", "gpu").partition(":")
    if kind not in ("cpu", "gpu", "tpu") or not (index or "0").isdigit():
        raise ValueError(f"device must be 'cpu', 'gpu' or 'tpu', or such as 'gpu:1': {wanted!r}")
    found = ops.devices(kind)
    if int(index or 0) >= len(found):
        card = _unseen_card(ops) if kind == "gpu" and not found else ""
        raise ValueError(
            f"device {wanted!r} is missing: {ops.name} finds {len(found)} of its kind. "
            f"{card}{'' if found else _advice(ops, kind)}".strip()
        )
    return found[int(index or 0)]


def _unseen_card(ops: CompiledBackend) -> str:
    """A sentence, if the NVIDIA driver lists a card that the user has not hidden."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or (
        ops.name == "jax" and os.environ.get("JAX_PLATFORMS") == "cpu"
    )
    if is_hidden or not (program := shutil.which("nvidia-smi")):
        return ""
    try:
        listed = subprocess.run([program, "-L"], capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    card = listed.stdout.decode(errors="replace").partition("\n")[0].partition(" (")[0].strip()
    return f"This machine has an NVIDIA card ({card}) that {ops.name} cannot see. " if card else ""


def _advice(ops: CompiledBackend, kind: str) -> str:
    if ops.name == "torch":
        return "A GPU needs a build of PyTorch with CUDA, and a TPU a model on JAX."
    extra = _EXTRAS.get((ops.name, kind), "tpu")
    backend = "" if (ops.name, kind) in _EXTRAS else ", and set KERAS_BACKEND=jax"
    return f"To use one, run in a checkout of fedstate: pip install '.[{extra}]'{backend}."
