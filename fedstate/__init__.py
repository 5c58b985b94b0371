"""The server side of federated learning: typed state, checked swaps and fast aggregation."""

from fedstate import (
    aggregators,
    algorithms,
    attacks,
    checkpoint,
    compression,
    models,
    optimizers,
    partition,
)
from fedstate.data.federated import FederatedData
from fedstate.runs.history import History, plot
from fedstate.server.aggregation import Stacked, aggregate
from fedstate.server.report import Report
from fedstate.server.server import Server
from fedstate.server.updates import ClientUpdate
from fedstate.simulation.client import Client
from fedstate.simulation.planning.plan import Plan
from fedstate.simulation.simulation import Simulation
from fedstate.state.containers import ModelWeights, ServerState
from fedstate.state.swap import model_weights_of, state_with_new_model_weights
from fedstate.state.validation import WeightMismatchError

__version__ = "0.3.0"

__all__ = [
    "Client",
    "ClientUpdate",
    "FederatedData",
    "History",
    "ModelWeights",
    "Plan",
    "Report",
    "Server",
    "ServerState",
    "Simulation",
    "Stacked",
    "WeightMismatchError",
    "aggregate",
    "aggregators",
    "algorithms",
    "attacks",
    "checkpoint",
    "compression",
    "model_weights_of",
    "models",
    "optimizers",
    "partition",
    "plot",
    "state_with_new_model_weights",
]
