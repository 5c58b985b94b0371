"""The rules by which a plan follows from device, model and data. None depends on a timing."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedstate.backends import Device
from fedstate.backends.cluster import Cluster
from fedstate.backends.cpu import threads
from fedstate.models.base import Model
from fedstate.simulation.planning.forms import Costs, forms_for
from fedstate.simulation.planning.memory import MOST_CLIENTS, Job, Memory
from fedstate.simulation.planning.plan import Plan, explained
from fedstate.state.clients.records import HOST_BYTES

# A CPU is faster with many clients side by side only if a step is too small to fill it.
_CPU_VECTORIZED_BYTES = 16 << 10
# Below this many bytes of weights and activations, times the steps of a round, threads cost more
# than they save.
_THREADED_WORK = 16 << 20
# On a CPU, products win up to so many values in a step's patches: for each weight, or in all.
_CPU_PATCHES = {"tensorflow": (1, 1 << 20), "jax": (16, 1 << 22)}
# On an accelerator, more values in one client's patches take longer to copy than its step does.
# On a CPU they would take too much memory.
_FILLING_PATCHES = 1 << 24
_IMPURE = "a model that needs its variables, or a global source of randomness,"
# Without a compiler, side by side saves Python's time, up to so many bytes of weights or of a step.
_CPU_REPLAYED_BYTES = 4 << 20


def make_plan(
    wanted: Plan, model: Model, job: Job, device: Device, cluster: Cluster | None
) -> Plan:
    """Fills in the fields that `wanted` leaves open, and refuses those that cannot work."""
    schedule, cohort, needs_host = job[:3]
    ops, traits, reasons = model.ops, model.traits, {}
    kind = ops.device_kind(device)
    on_cpu, is_jax = kind == "cpu", ops.name == "jax"
    is_even = len(schedule.batch_sizes) == 1
    model_bytes = sum(spec.nbytes for spec in model.template.specs)
    memory = Memory(model, job, device)
    if cluster:
        # The processes may differ in their free memory, but must have one plan.
        memory.quarter = int(cluster.agree([np.array(memory.quarter, np.int64)])[0])

    def choose(name: str, *rules: tuple[object, object, str]) -> Any:
        """The user's value, or that of the first (condition, value, reason) that holds."""
        given = (getattr(wanted, name) is not None, getattr(wanted, name), "as requested")
        _, value, reasons[name] = next(rule for rule in (given, *rules) if rule[0])
        return value

    patches = schedule.batch_size * (traits.convolutions.patches if traits.convolutions else 0)
    products_pay, why_products = _products_pay(model, patches, on_cpu)
    products = products_pay if wanted.convolutions is None else wanted.convolutions == "products"
    why_apart = _why_apart(wanted, model, job, memory, on_cpu) if ops.is_eager else None
    replays = ops.is_eager and not why_apart
    compile_ = choose(
        "compile",
        (ops.is_eager, "graph", "a step side by side is traced once, and replayed"),
        (is_jax, "xla", "JAX compiles with XLA"),
        (not traits.is_pure, "graph", "the model trains through its variables"),
        (no_xla := ops.why_no_xla(), "graph", no_xla or ""),
        (
            traits.prefers_cudnn and kind == "gpu",
            "graph",
            "cuDNN's recurrent cells run outside XLA",
        ),
        (not traits.supports_xla or schedule.has_text, "graph", "XLA cannot compile this model"),
        (on_cpu and traits.convolves and not products, "graph", "XLA loops slow convolutions down"),
        (on_cpu and traits.custom_code, "graph", f"{traits.custom_code} may be slow under XLA"),
        (traits.mixes_rows and not is_even, "graph", "one graph serves batches of every size"),
        (True, "xla", "XLA fuses each step"),
    )
    short_batches = choose(
        "short_batches",
        (is_even, "exact", "all batches have one size"),
        (traits.mixes_rows, "exact", f"padding might reach real rows through {traits.mixes_rows}"),
        (
            compile_ != "xla" and not (wanted.vectorize or replays),
            "exact",
            "no size needs a compilation",
        ),
        (True, "masked", "one compilation serves every size"),
    )
    has_one_shape = is_even or short_batches == "masked"
    all_products = traits.is_dense or (products and traits.is_plain_cnn)
    vectorize = choose(
        "vectorize",
        (why_apart, False, why_apart or ""),
        (replays and has_one_shape, True, "one step for all clients saves Python's time"),
        (compile_ != "xla" or not traits.is_pure, False, "it pays only under XLA"),
        (not has_one_shape, False, "batches differ in size"),
        (cohort == 1, False, "a round has one client"),
        (on_cpu and not traits.is_dense, False, "on a CPU it pays only for dense layers"),
        (on_cpu and model_bytes > _CPU_VECTORIZED_BYTES, False, "one client stays in the cache"),
        (not (is_jax or all_products), False, "TensorFlow vectorises only matrix products"),
        (traits.uses_float16 and not is_jax, False, "TensorFlow cannot vectorise loss scaling"),
        (True, True, "one client's step cannot fill the device"),
    )
    convolutions = choose(
        "convolutions",
        (not traits.convolves, "stock", "the model has none"),
        (ops.is_eager, "stock", "PyTorch runs its own"),
        (not traits.convolutions, "stock", why_products),
        (compile_ != "xla", "stock", "products pay only under XLA" if products else why_products),
        (on_cpu and vectorize, "products", "side by side they are one batched product"),
        (not on_cpu and not vectorize, "stock", "the clients train one after another"),
        (True, "products" if products else "stock", why_products),
    )
    step_bytes = model_bytes + schedule.batch_size * traits.bytes_per_row
    workers = choose(
        "workers",
        (cluster, 1, "each device runs one chunk at a time"),
        (not on_cpu, 1, "the device runs one chunk at a time"),
        (not traits.is_pure or compile_ == "none", 1, "the model is in use by one client"),
        (ops.is_eager and vectorize, 1, "each operation uses all cores"),
        (step_bytes * cohort * schedule.mean_steps < _THREADED_WORK, 1, "a round is little work"),
        (True, min(threads.cores(), cohort), "one for each core"),
    )
    aggregate = choose(
        "aggregate",
        (needs_host, "host", "the round calls your NumPy function"),
        (cluster, "device", "devices exchange partial results, not clients"),
        (on_cpu, "host", "NumPy reads the trained weights in place, faster than XLA on a CPU"),
        (
            memory.held_bytes > memory.quarter,
            "host",
            "the cohort that the rule holds would not fit",
        ),
        (True, "device", "the trained weights never leave the device"),
    )
    data_bytes = int(schedule.sizes.sum()) * schedule.row_bytes
    rows = choose(
        "rows",
        (not schedule.is_in_memory, "sampled", "the data is read when it is sampled"),
        (not on_cpu and data_bytes > memory.quarter, "sampled", "all would crowd the device"),
        (True, "resident", "they are copied to the device once"),
    )
    device_states, host_states = wanted.device_states, wanted.host_states
    if job.kept_bytes:
        device_states = choose(
            "device_states",
            (cluster, 0, "a client's next chunk may run on any of the devices"),
            (on_cpu, 0, "the device's memory is the host's"),
            (True, memory.quarter, "a quarter of the device's free memory"),
        )
        host_states = choose("host_states", (True, HOST_BYTES, "the rest goes to a temporary file"))
    reserved = (device_states or 0) + data_bytes * (rows == "resident")
    reserved += memory.held_bytes * (aggregate == "device")

    def most_lanes(batch_size: int, usual_rows: float) -> int:
        patched, reads = convolutions == "products", rows == "sampled"
        lanes = memory.lanes(batch_size, usual_rows, vectorize, patched, reserved, reads)
        return wanted.chunk_size or lanes

    pads = vectorize or short_batches == "masked"
    costs = _costs(model, memory, on_cpu) if pads and (compile_ == "xla" or replays) else None
    forms = forms_for(
        schedule, cohort, cluster.size if cluster else workers, costs, vectorize, most_lanes
    )
    if wanted.chunk_size and len(forms) == 1:
        forms = (forms[0]._replace(lanes=wanted.chunk_size),)
    largest = max(form.lanes for form in forms)
    chunk_size = choose(
        "chunk_size",
        (len(forms) > 1, largest, f"clients go by size, in {len(forms)} compiled forms"),
        (True, largest, f"an equal share for each worker, as memory allows, up to {MOST_CLIENTS}"),
    )
    for is_impossible, why in (
        (is_jax and compile_ == "graph", "compile='graph' is for TensorFlow"),
        (ops.is_eager and compile_ == "xla", "compile='xla' is for TensorFlow and JAX"),
        (wanted.vectorize and why_apart, why_apart),
        (not traits.is_pure and (vectorize or workers > 1), f"{_IMPURE} trains clients one by one"),
        (traits.mixes_rows and short_batches == "masked", f"{traits.mixes_rows} cannot be masked"),
        (wanted.convolutions == "products" and compile_ != "xla", "products need compile='xla'"),
        (wanted.convolutions == "products" and not traits.is_pure, f"{_IMPURE} has no products"),
        (cluster and not traits.is_pure, f"{_IMPURE} trains on one device"),
        (
            cluster and (workers > 1 or compile_ == "none"),
            "several devices share one compiled call",
        ),
        (rows == "resident" and not schedule.is_in_memory, "the rows are read when sampled"),
        (needs_host and aggregate == "device", "a NumPy function needs aggregate='host'"),
        (vectorize and traits.uses_float16 and not is_jax, "float16 side by side needs JAX"),
        (vectorize and not has_one_shape, "clients side by side need short_batches='masked'"),
    ):
        if is_impossible:
            raise ValueError(f"the plan cannot work: {why}")
    plan = Plan(
        compile=compile_,
        vectorize=vectorize,
        chunk_size=chunk_size,
        workers=workers,
        short_batches=short_batches,
        aggregate=aggregate,
        convolutions=convolutions,
        rows=rows,
        device_states=device_states,
        host_states=host_states,
    )
    where = f"{cluster.size} devices, from {device}" if cluster else str(device)
    return explained(
        plan,
        backend=ops.name,
        device=where,
        reasons=reasons,
        forms=forms,
        reserved=reserved - data_bytes * (rows == "resident"),
    )


def _why_apart(wanted: Plan, model: Model, job: Job, memory: Memory, on_cpu: bool) -> str | None:
    """Why a framework without a compiler trains the clients one after another, if it does."""
    traits, schedule = model.traits, job.schedule
    step_bytes = max(memory.changing_bytes, schedule.batch_size * traits.bytes_per_row)
    for holds, why in (
        (wanted.vectorize is False, "as requested"),
        (job.cohort == 1, "a round has one client"),
        (traits.mixes_rows and len(schedule.batch_sizes) > 1, "batches differ in size"),
        (on_cpu and traits.convolves, "on a CPU, convolutions are slower side by side"),
        (on_cpu and step_bytes > _CPU_REPLAYED_BYTES, "one client's step fills a core"),
    ):
        if holds and not wanted.vectorize:
            return why
    return model.why_not_side_by_side()


def _costs(model: Model, memory: Memory, on_cpu: bool) -> Costs:
    """A CPU core moves some 10 GB a second, and an accelerator 2,000, with 4 us for a launch."""
    launches = 4 * len(model.template.specs)
    call, launch = (5e6, 3e3) if on_cpu else (6e8, 8e6)
    return Costs(call, launches * launch, 4 * memory.changing_bytes, 3 * model.traits.bytes_per_row)


def _products_pay(model: Model, patches: int, on_cpu: bool) -> tuple[bool, str]:
    """Whether convolutions are faster as products, with `patches` values in a step's; and why."""
    traits = model.traits
    if traits.convolutions is None:
        return False, "not all of them have a form as a product"
    if on_cpu and patches <= _FILLING_PATCHES and (why := model.ops.why_slow_convolutions()):
        return True, why
    if on_cpu:
        for_each_weight, in_all = _CPU_PATCHES[model.ops.name]
        if patches <= max(for_each_weight * traits.convolutions.kernels, in_all):
            return True, "the images are small beside the kernels"
        return False, "copying the patches would cost more than it saves"
    if patches <= _FILLING_PATCHES:
        return True, "side by side they are one batched product"
    return False, "one client's step fills the device"
