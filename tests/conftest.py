import importlib.util
import os
import pathlib

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["MPLBACKEND"] = "Agg"
# Not the user's own cache of compiled programs.
os.environ["XDG_CACHE_HOME"] = str(pathlib.Path(__file__).parents[1] / ".tox" / "cache")
if not importlib.util.find_spec("tensorflow"):
    os.environ.setdefault("KERAS_BACKEND", "jax")

import pytest
from support import FRAMEWORKS, Arrays

from fedstate import backends

collect_ignore = [] if "torch" in FRAMEWORKS else ["pytorch"]

DATA = pathlib.Path(
    os.environ.get("FEDSTATE_DATA", pathlib.Path(__file__).parents[2] / "shared/data")
)


@pytest.fixture(autouse=True)
def seeded_models(request):
    uses_keras = request.path.parent.name != "pytorch"
    if uses_keras and {"keras", "layers", "mlp"} & set(vars(request.module)):
        importlib.import_module("keras").utils.set_random_seed(0)


@pytest.fixture(params=["numpy", *FRAMEWORKS])
def kind(request):
    """Makes arrays of each installed framework."""
    return Arrays(request.param)


@pytest.fixture(params=["numpy", *FRAMEWORKS, *(f"{name}-compiled" for name in FRAMEWORKS)])
def arrays(request, monkeypatch):
    """As `kind`; "compiled" takes the path that arrays on an accelerator take."""
    return _arrays(request.param, monkeypatch)


@pytest.fixture(params=["numpy", *(f"{name}-compiled" for name in FRAMEWORKS)])
def engine(request, monkeypatch):
    """Each backend's own arithmetic, once."""
    return _arrays(request.param, monkeypatch)


def _arrays(param, monkeypatch):
    name, _, compiled = param.partition("-")
    if compiled:
        monkeypatch.setattr(backends.named(name), "in_host_memory", lambda array: False)
    return Arrays(name)


@pytest.fixture
def data_file():
    """The path of a public data set in the folder FEDSTATE_DATA."""

    def find(name):
        if not (DATA / name).exists():
            pytest.skip(f"{name} is not in the folder FEDSTATE_DATA")
        return DATA / name

    return find
