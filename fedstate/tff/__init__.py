"""Building blocks for TensorFlow Federated 0.87."""

try:
    import tensorflow_federated  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error.name} is missing; in a checkout of fedstate, run: python scripts/install_tff.py",
        name=error.name,
    ) from error

from fedstate.tff.factories import aggregation_factory
from fedstate.tff.optimizers import optimizer
from fedstate.tff.process import build_process
from fedstate.tff.program_state import ProgramStateManager
from fedstate.tff.states import from_tff_state, swap_at_server, to_tff_state, type_of

__all__ = [
    "ProgramStateManager",
    "aggregation_factory",
    "build_process",
    "from_tff_state",
    "optimizer",
    "swap_at_server",
    "to_tff_state",
    "type_of",
]
