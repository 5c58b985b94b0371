"""Digests of what a run depends on, by which a resumed run knows its own checkpoints."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from numbers import Real
from typing import Any

import attrs
import xxhash

from fedstate.server.server import Server
from fedstate.simulation.data import FederatedData
from fedstate.simulation.learner import Learner, unwrapped
from fedstate.state import nests


def digests(parts: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: hashlib.sha256(repr(_stable(part)).encode()).hexdigest()[:16]
        for name, part in parts.items()
    }


def of_server(server: Server) -> dict[str, Any]:
    """A rule of a plain class is known by its name, and by the numbers and text that it holds."""
    rule, settings = server.aggregator, []
    while rule is not None:
        public = {k: v for k, v in getattr(rule, "__dict__", {}).items() if not k.startswith("_")}
        settings += sorted((k, v) for k, v in public.items() if isinstance(v, (Real, str)))
        rule = getattr(rule, "inner", None)  # type: ignore[assignment]
    return {
        "rule": (server.aggregator, server.optimizer),
        "setting of the aggregator": [(name, str(value)) for name, value in settings],
    }


def of_data(data: FederatedData) -> dict[str, Any]:
    """Clients that are read when they are sampled are known by their sizes alone."""
    parts: dict[str, Any] = {"split of the data": data.sizes.tobytes()}
    if data.resident is not None:
        digest = xxhash.xxh3_128()
        for x in nests.leaves_of(data.resident):
            digest.update(repr(x.tolist()).encode() if x.dtype.hasobject else x.ravel().view("u1"))
        parts["data"] = digest.hexdigest()
    return parts


def of_learner(learner: Learner) -> dict[str, Any]:
    """The layers without their names, which Keras numbers anew for every model that it builds."""
    layers = [
        (type(layer).__name__, getattr(layer, "activation", None), getattr(layer, "rate", None))
        for layer in learner.layers
        if type(layer).__name__ != "InputLayer"
    ]
    losses = [
        (unwrapped(x)[1].get("from_logits"), x) for x in nests.leaves_of(learner.objective.loss)
    ]
    return {
        "model": (layers, list(map(str, learner.template.specs))),
        "loss": (losses, nests.leaves_of(learner.objective.loss_weights)),
    }


def _stable(value: Any) -> Any:
    """The same in every process: a name stands for code, and for objects that we do not know."""
    if value is None or isinstance(value, (bool, int, float, str, bytes)):
        return value
    if isinstance(value, (list, tuple)):
        return list(map(_stable, value))
    if (names := nests.field_names(type(value))) is not None:
        # Settings at their defaults are left out, so that a release may add new ones.
        fields = attrs.fields_dict(type(value)) if attrs.has(type(value)) else {}
        changed = [n for n in names if n not in fields or getattr(value, n) != fields[n].default]
        return type(value).__name__, [(name, _stable(getattr(value, name))) for name in changed]
    return getattr(value, "__name__", type(value).__name__)
