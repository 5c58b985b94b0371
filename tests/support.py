"""Helpers that several test files share."""

import importlib
import importlib.util
import pathlib
import socket
import struct
import subprocess
import sys
import textwrap
import tracemalloc

import ml_dtypes
import numpy as np
import optree
import pytest
from tensorboardX.proto import event_pb2

import fedstate as fs

# Files that earlier releases wrote. Every later release must open them.
RELEASED = pathlib.Path(__file__).with_name("released")
HAS_TFF = importlib.util.find_spec("tensorflow_federated") is not None
FRAMEWORKS = [name for name in ("tensorflow", "jax", "torch") if importlib.util.find_spec(name)]
if HAS_TFF:
    FRAMEWORKS.remove("jax")  # The one that TFF brings is older than we support.

# For slow tests in which the framework plays no part.
IS_MAIN_ENVIRONMENT = "tensorflow" in FRAMEWORKS and not HAS_TFF
in_one_environment = pytest.mark.skipif(not IS_MAIN_ENVIRONMENT, reason="one environment is enough")

needs_loopback_name = pytest.mark.skipif(
    not socket.gethostbyname(socket.gethostname()).startswith("127."),
    reason="processes would talk through this host's name, which is not loopback",
)


class Arrays:
    """Makes arrays of one framework, 64-bit ones included."""

    def __init__(self, name):
        self.name = name
        self.module = importlib.import_module(name)
        self.type = getattr(self.module, {"numpy": "ndarray", "jax": "Array"}.get(name, "Tensor"))

    def __call__(self, value, dtype=None):
        if dtype is None and not hasattr(value, "dtype"):
            dtype = np.float32
        array = np.array(value, dtype)
        if self.name == "tensorflow":
            return self.module.constant(array)
        if self.name == "jax":
            jax = self.module
            with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
                return jax.numpy.asarray(array)
        if self.name == "torch":
            if array.dtype.kind in "OSU":
                pytest.skip("PyTorch has no text")
            if array.dtype.name == "bfloat16":
                return self.module.tensor(array.astype("f4")).bfloat16()
            return self.module.tensor(array)
        return array

    def nest(self, nest):
        return optree.tree_map(self, nest)


def update(trainable, num_examples=1, non_trainable=(), client_id=None):
    return fs.ClientUpdate(fs.ModelWeights(trainable, non_trainable), num_examples, client_id)


def parts_of(state):
    clients = {repr(client): parts for client, parts in state.client_states.items()}
    servers = state.optimizer_state, state.delta_aggregate_state, state.algorithm_state
    return state.model, *servers, clients, state.round_num


def leaves(nest):
    if isinstance(nest, fs.ServerState):
        nest = parts_of(nest)
    if isinstance(nest, fs.ModelWeights):
        nest = (nest.trainable, nest.non_trainable)
    if isinstance(nest, tuple):
        return [leaf for part in nest for leaf in leaves(part)]
    return list(map(as_numpy, optree.tree_leaves(nest)))


def as_numpy(x):
    if str(getattr(x, "dtype", "")) == "torch.bfloat16":
        return as_numpy(x.float()).astype(ml_dtypes.bfloat16)
    x = x.detach().cpu() if hasattr(x, "detach") else x
    return np.asarray(x.numpy() if hasattr(x, "numpy") else x)


def keys(nest):
    """The text keys on the way to each leaf."""
    if isinstance(nest, fs.ServerState):
        nest = parts_of(nest)
    if isinstance(nest, fs.ModelWeights):
        nest = (nest.trainable, nest.non_trainable)
    if isinstance(nest, tuple):
        return [path for part in nest for path in keys(part)]
    return [[key for key in path if isinstance(key, str)] for path in optree.tree_paths(nest)]


def assert_same_keys(found, expected):
    """Unless one side is only a list of arrays, as a literal often is."""
    own, wanted = keys(found), keys(expected)
    assert own == wanted or not any(own) or not any(wanted)


def assert_identical(found, expected):
    assert_same_keys(found, expected)
    for a, b in zip(leaves(found), leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes()


def assert_close(found, expected, tolerance=1e-5):
    assert_same_keys(found, expected)
    for a, b in zip(leaves(found), leaves(expected), strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(
            a.astype(float), b.astype(float), tolerance, tolerance, equal_nan=False
        )


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def python(code, *arguments, **options):
    """Runs code in a new interpreter, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def logged(directory):
    """{name: {round: value}} as TensorBoard shows it: a restart hides the later rounds."""
    scalars = {}
    for path in sorted(directory.iterdir()):
        content = path.read_bytes()
        while content:
            (length,) = struct.unpack("<Q", content[:8])
            event = event_pb2.Event.FromString(content[12 : 12 + length])
            for points in scalars.values() if event.HasField("session_log") else ():
                for step in [step for step in points if step >= event.step]:
                    del points[step]
            for value in event.summary.value:
                scalars.setdefault(value.tag, {})[event.step] = value.simple_value
            content = content[16 + length :]
    return scalars
