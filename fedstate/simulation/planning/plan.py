"""What runs where."""

from __future__ import annotations

import copy
from typing import Literal

import attrs

from fedstate.settings import checked, flag, whole
from fedstate.simulation.cohorts.schedule import Form


@attrs.frozen(kw_only=True, repr=False)
class Plan:
    """How a `Simulation` runs. Pass one to set some fields; the rules fill in the rest.

    Attributes:
        compile: "xla", "graph" (PyTorch, or TensorFlow without XLA) or "none", for debugging.
        vectorize: Whether a chunk's clients train side by side, rather than one after another.
        chunk_size: How many clients one compiled call trains and aggregates.
        workers: How many chunks run at once.
        short_batches: "masked" pads an epoch's last batch and hides the padding; "exact" runs it
            at its true size.
        aggregate: "device" compiles aggregation and the server's step with the training; "host"
            runs them in NumPy.
        convolutions: "products" runs them under XLA as patches times a matrix; "stock" as they are.
        rows: "resident" keeps all on the device; "sampled" brings each chunk its own.
        device_states: How many bytes of clients' states this process may keep on the device.
        host_states: How many more in host memory. The rest go to a temporary file.
        backend: The framework. It cannot be set: it follows the model.
        device: Where the clients train. It cannot be set here, but by `Simulation(device=)`.
        reasons: Why each field is what it is.
        optimizer: What the clients train with, in words.
        forms: The shapes of chunk that are compiled, each for clients up to some size.
        reserved: The bytes of the device that a held cohort and the clients' states may yet take.
    """

    compile: Literal["xla", "graph", "none"] | None = attrs.field(
        default=None, validator=attrs.validators.in_((None, "xla", "graph", "none"))
    )
    vectorize: bool | None = checked(flag, optional=True, default=None)
    chunk_size: int | None = checked(whole, 1, optional=True, default=None)
    workers: int | None = checked(whole, 1, optional=True, default=None)
    short_batches: Literal["masked", "exact"] | None = attrs.field(
        default=None, validator=attrs.validators.in_((None, "masked", "exact"))
    )
    aggregate: Literal["device", "host"] | None = attrs.field(
        default=None, validator=attrs.validators.in_((None, "device", "host"))
    )
    convolutions: Literal["products", "stock"] | None = attrs.field(
        default=None, validator=attrs.validators.in_((None, "products", "stock"))
    )
    rows: Literal["resident", "sampled"] | None = attrs.field(
        default=None, validator=attrs.validators.in_((None, "resident", "sampled"))
    )
    device_states: int | None = checked(whole, optional=True, default=None)
    host_states: int | None = checked(whole, optional=True, default=None)
    backend: str | None = attrs.field(default=None, init=False)
    device: str | None = attrs.field(default=None, init=False)
    reasons: dict[str, str] = attrs.field(factory=dict, eq=False, init=False)
    optimizer: str = attrs.field(default="", eq=False, init=False)
    forms: tuple[Form, ...] = attrs.field(default=(), eq=False, init=False)
    reserved: int = attrs.field(default=0, eq=False, init=False)

    def __repr__(self) -> str:
        settings = attrs.asdict(self, filter=lambda f, x: f.init and x is not None, recurse=False)
        if not self.reasons:
            return f"Plan({', '.join(f'{name}={value!r}' for name, value in settings.items())})"
        rows = (f"  {name:<14}{settings[name]!s:<12}{why}" for name, why in self.reasons.items())
        return "\n".join([f"Plan: {self.backend} on {self.device}; {self.optimizer}", *rows])


def explained(plan: Plan, **fields: object) -> Plan:
    """A copy with new values, also for the fields that only report."""
    new = copy.copy(plan)
    for name, value in fields.items():
        object.__setattr__(new, name, value)
    return new


def shrunk(plan: Plan, factor: float) -> Plan | None:
    """With at most `factor` times the clients in a chunk; None if there is only one."""
    if all(form.lanes == 1 for form in plan.forms):
        return None
    forms = tuple(form._replace(lanes=max(int(form.lanes * factor), 1)) for form in plan.forms)
    reasons = plan.reasons | {"chunk_size": "a larger chunk did not fit the device"}
    return explained(plan, forms=forms, chunk_size=max(x.lanes for x in forms), reasons=reasons)
