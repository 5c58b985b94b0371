"""Who takes part in a round, and with what weight."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedstate.aggregators import Aggregator
from fedstate.server.feeding import valid_weight
from fedstate.settings import instance, whole
from fedstate.simulation.data import FederatedData
from fedstate.simulation.schedule import COHORT_STREAM, Moment

ClientWeights = Mapping[Any, float] | Callable[[Any, int], float] | None


class Draw(NamedTuple):
    """Indexes of clients that have rows and weight, and the rate that privacy may claim."""

    clients: np.ndarray
    weights: np.ndarray
    sampling_rate: float


class Sampler:
    """Its cost grows with the cohort, not with the population.

    Attributes:
        size: The clients of a round; under a private rule, their expected number.
        rate: Their share of the clients that have rows.
    """

    def __init__(
        self, data: FederatedData, rule: Aggregator, size: int | None, weights: ClientWeights
    ) -> None:
        self._data, self._private, self._weights = data, rule.private_rule, weights
        self._active = np.flatnonzero(data.sizes)
        population = len(self._active)
        if size is None:
            size = max(round(self._private.clients_per_round), 1) if self._private else population
        self.size = whole("clients_per_round", size, 1)
        if size > population:
            raise ValueError(f"clients_per_round is {size}, but {population} clients have rows")
        if size < rule.min_clients:
            raise ValueError(f"{rule!r} needs {rule.min_clients} clients a round, not {size}")
        self.rate = size / population
        if weights is not None and not callable(weights):
            instance("client_weights", weights, Mapping, "{id: weight} or lambda id, rows: 1")
            self._weighed(self._active, 1.0)

    def sample(
        self, moment: Moment, agree: Callable[[Sequence[np.ndarray]], list[np.ndarray]]
    ) -> Draw:
        """By the seed or, under a private rule, by a secret that all processes `agree` on."""
        population, size, rate = len(self._active), self.size, 1.0
        if self._private is None:
            rng = moment.generator(COHORT_STREAM)
        else:
            rng = np.random.default_rng(agree([self._private.draw_secret(moment.round_num)])[0])
            # The same as tossing a coin for each client.
            size, rate = rng.binomial(population, self.rate), self.rate
        return self._weighed(np.sort(self._active[rng.choice(population, size, False)]), rate)

    def choose(self, client_ids: Iterable[Any]) -> Draw:
        if isinstance(client_ids, (str, bytes)):
            raise TypeError(f"clients must be a list of ids, found {client_ids!r}")
        clients = self._data.indices_of(client_ids)
        distinct, counts = np.unique(clients, return_counts=True)
        if len(repeated := distinct[counts > 1]):
            raise ValueError(f"client id {self._data.client_ids[repeated[0]]!r} is repeated")
        return self._weighed(clients[self._data.sizes[clients] > 0], 1.0)

    def described_weights(self) -> Any:
        """The function that gives the clients' weights, or the weights themselves, or None."""
        is_table = isinstance(self._weights, Mapping)
        return [*map(self._weight, self._active.tolist())] if is_table else self._weights

    def _weighed(self, clients: np.ndarray, rate: float) -> Draw:
        weights = self._data.sizes[clients].astype(np.float64)
        if self._weights is not None:
            weights[:] = list(map(self._weight, clients))
        return Draw(clients[weights > 0], weights[weights > 0], rate)

    def _weight(self, index: int) -> float:
        client, weights = self._data.client_ids[index], self._weights
        if callable(weights):
            return valid_weight(client, weights(client, int(self._data.sizes[index])))
        if weights is None or client not in weights:
            raise ValueError(f"client_weights has no weight for client {client!r}")
        return valid_weight(client, weights[client])
