"""Who takes part in a round, and with what weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedstate.aggregators import Aggregator
from fedstate.backends import Nest
from fedstate.data.federated import FederatedData
from fedstate.privacy.accounting import Sampling
from fedstate.server.feeding import valid_weight
from fedstate.server.report import ClientId
from fedstate.settings import instance, whole
from fedstate.simulation.cohorts.schedule import RoundSeed

ClientWeights = Mapping[Nest, float] | Callable[..., float] | None
# From the round, the ids of the clients that have rows, and a generator, to a cohort's ids.
Select = Callable[[int, tuple[ClientId, ...], np.random.Generator], Iterable[ClientId]]


class Draw(NamedTuple):
    """Indexes of clients that have rows and weight, and how they were drawn."""

    clients: np.ndarray
    weights: np.ndarray
    sampling: Sampling


class Sampler:
    """Its cost grows with the cohort, not with the population.

    Attributes:
        size: The clients of a round; under a private rule, their expected number.
        usual_most: A size that about one Poisson sample in forty exceeds; else `size`.
        sampling: How `sample` draws them, for the privacy ledger.
        select: The user's function that draws them instead, or None.
    """

    def __init__(
        self,
        data: FederatedData,
        rule: Aggregator,
        size: int | None,
        weights: ClientWeights,
        select: Select | None = None,
    ) -> None:
        self._data, self._private, self._weights = data, rule.private_rule, weights
        self._active, self.select = np.flatnonzero(data.sizes), select
        if weights is not None and not callable(weights):
            instance("client_weights", weights, Mapping, "{id: weight} or lambda id, rows: 1")
            self._weighed(self._active, Sampling())
        if select is not None:
            if self._private:
                raise ValueError(
                    "private_mean draws its own secret cohort, so it takes no select. For one of "
                    "your own, use sim.next(state, clients, fixed_size=...)."
                )
            self._ids = tuple(data.client_ids[index] for index in self._active)
            size = size or max(len(self.sample(RoundSeed(0, 0)).clients), rule.min_clients, 1)
        population = len(self._active)
        expected: float = population if size is None else whole("clients_per_round", size, 1)
        if self._private:
            expected = self._private.clients_per_round
            if size is not None and size != expected:
                raise ValueError(
                    f"Simulation has clients_per_round={size}, but private_mean has "
                    f"clients_per_round={expected:g}, by which it divides the sum: each step would "
                    f"be {size / expected:.3g} times what it should. Leave out the Simulation's."
                )
        if expected > population:
            raise ValueError(
                f"clients_per_round is {expected:g}, but {population} clients have rows"
            )
        size = self.size = max(round(expected), 1)
        if size < rule.min_clients:
            raise ValueError(f"{rule!r} needs {rule.min_clients} clients a round, not {size}")
        self.sampling = Sampling(expected / population if self._private else 1.0)
        spread = math.sqrt(expected * (1 - self.sampling.rate))
        self.usual_most = min(size + math.ceil(2 * spread), population)

    def round_seed(
        self, seed: int, round_num: int, agree: Callable[[Sequence[np.ndarray]], list[np.ndarray]]
    ) -> RoundSeed:
        """Under a private rule it has a secret, which all processes `agree` on."""
        if self._private is None:
            return RoundSeed(seed, round_num)
        return RoundSeed(seed, round_num, agree([self._private.draw_secret(round_num)])[0])

    def sample(self, round_seed: RoundSeed) -> Draw:
        population, rng = len(self._active), round_seed.cohort_generator()
        if self.select is not None:
            cohort = self.select(round_seed.round_num, self._ids, rng)
            return self.choose(instance("what select gives", cohort, Iterable, "ids[:10]"), False)
        # Under a private rule, the same as tossing a coin for each client.
        size = rng.binomial(population, self.sampling.rate) if self._private else self.size
        chosen = np.sort(self._active[rng.choice(population, size, False)])
        return self._weighed(chosen, self.sampling)

    def choose(self, client_ids: Iterable[ClientId], fixed_size: bool) -> Draw:
        if isinstance(client_ids, (str, bytes)):
            raise TypeError(f"clients must be a list of ids, found {client_ids!r}")
        clients = self._data.indices_of(client_ids)
        distinct, counts = np.unique(clients, return_counts=True)
        if len(repeated := distinct[counts > 1]):
            raise ValueError(f"client id {self._data.client_ids[repeated[0]]!r} is repeated")
        return self._weighed(
            clients[self._data.sizes[clients] > 0], Sampling(fixed_size=fixed_size)
        )

    def described_weights(self) -> Nest:
        """The function that gives the clients' weights, or the weights themselves, or None."""
        is_table = isinstance(self._weights, Mapping)
        return [self._weight(i) for i in self._active.tolist()] if is_table else self._weights

    def _weighed(self, clients: np.ndarray, sampling: Sampling) -> Draw:
        weights = self._data.sizes[clients].astype(np.float64)
        if self._weights is not None:
            weights[:] = [self._weight(client) for client in clients]
        return Draw(clients[weights > 0], weights[weights > 0], sampling)

    def _weight(self, index: int) -> float:
        client, weights = self._data.client_ids[index], self._weights
        if callable(weights):
            return valid_weight(client, weights(client, int(self._data.sizes[index])))
        if weights is None or client not in weights:
            raise ValueError(f"client_weights has no weight for client {client!r}")
        return valid_weight(client, weights[client])
