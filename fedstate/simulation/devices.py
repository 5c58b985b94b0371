"""From the `device` that a user names to the framework's own."""

from __future__ import annotations

from typing import Any

from fedstate.backends.cluster import Cluster
from fedstate.backends.compiled import CompiledBackend


def find_devices(ops: CompiledBackend, wanted: Any) -> tuple[Any, Cluster | None]:
    """This process's first device, and the cluster if there are several."""
    is_strategy = hasattr(wanted, "num_replicas_in_sync")
    if not is_strategy:
        names = wanted if isinstance(wanted, (list, tuple)) else [wanted]
        devices = [_find_device(ops, name) for name in names]
        if len(set(devices)) != len(devices) or len(set(map(ops.device_kind, devices))) != 1:
            raise ValueError(f"device must list different devices of one kind, found {wanted!r}")
        if len(devices) == 1:
            return devices[0], None
    cluster: Cluster
    if ops.name == "jax":
        from fedstate.backends.jax_cluster import JaxCluster

        if is_strategy:
            raise ValueError(
                "Keras runs on JAX here: pass jax.devices(), not a TensorFlow strategy"
            )
        cluster = JaxCluster(devices)
    else:
        import tensorflow as tf

        from fedstate.backends.tensorflow_cluster import TensorFlowCluster

        cluster = TensorFlowCluster(
            wanted if is_strategy else tf.distribute.MirroredStrategy(devices)
        )
    return cluster.devices[0], cluster if cluster.size > 1 else None


def _find_device(ops: CompiledBackend, wanted: Any) -> Any:
    """The framework's device for None, "cpu", "gpu", "tpu", "gpu:1" or a device of its own."""
    if wanted is None:
        return next(found for kind in ("tpu", "gpu", "cpu") for found in ops.devices(kind))
    if hasattr(wanted, "platform") and ops.name == "jax":
        return wanted
    name = str(getattr(wanted, "name", wanted)).lower().rpartition("/")[2].removeprefix("device:")
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "gpu", "tpu") or not (index or "0").isdigit():
        raise ValueError(f"device must be 'cpu', 'gpu' or 'tpu', or such as 'gpu:1': {wanted!r}")
    found = ops.devices(kind)
    if int(index or 0) >= len(found):
        raise ValueError(f"device {wanted!r} is missing: {ops.name} finds {len(found)} of its kind")
    return found[int(index or 0)]
