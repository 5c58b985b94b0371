"""What a simulated run depends on."""

from __future__ import annotations

import pathlib

import numpy as np

from fedstate.algorithms.base import FedAvg
from fedstate.data import digests
from fedstate.data.federated import FederatedData
from fedstate.fingerprints.details import Details
from fedstate.fingerprints.fingerprint import Fingerprint
from fedstate.runs import identity
from fedstate.simulation.cohorts.sampling import Sampler
from fedstate.simulation.rounds import Method
from fedstate.simulation.training.steps import Steps

# What every run had whose checkpoints do not name these.
_UNNAMED = {
    "algorithm": FedAvg(),
    "choice of personal weights": [],
    "attack": None,
    "compression": None,
    "select": None,
}


def identity_of(
    directory: pathlib.Path,
    steps: Steps,
    method: Method,
    data: FederatedData,
    sampler: Sampler,
    seed: int,
) -> identity.Identity:
    model, server = steps.model, method.server
    settings: dict[str, object] = {
        "client setting": (method.client, sampler.size),
        "transform_updates": method.transform,
        "algorithm": method.algorithm,
        "attack": method.attack,
        "compression": method.compression,
        "select": sampler.select,
    }
    outline = model.outline() | identity.outline_of_server(server)
    outline |= {"seed": seed, "choice of personal weights": sorted(steps.roles.personal)}
    # Nothing of the clients is written in a private run, not even a digest.
    if server.aggregator.private_rule:
        outline["number of clients"] = int(np.count_nonzero(data.sizes))
    else:
        settings["client_weights"] = sampler.described_weights()
        outline["split of the data"] = data.sizes.tobytes()
        outline["list of client ids"] = Fingerprint().of(data.client_ids)
        if (rows := digests.of_rows(data)) is not None:
            outline["data"] = rows

    def describe() -> Details:
        return model.details(settings | {"rule": (server.aggregator, server.optimizer)})

    return identity.Identity(directory, outline | settings, describe, _UNNAMED)
