"""An algorithm as a round sees it: the channels that it adds, and its step on the server."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from fedstate.aggregators.average import Mean
from fedstate.algorithms.base import DELTA, Algorithm, ClientView, LocalOptimizer, ServerView
from fedstate.algorithms.vector import Parts, Vector, as_parts, as_plain
from fedstate.backends import NUMPY, Array, Backend, Nest, dtypes
from fedstate.backends.tiles import Spec
from fedstate.folds.aggregator import Aggregator
from fedstate.server.channels import Channel, ChannelState, ServerInputs, guard_of
from fedstate.server.layout import TRAINABLE
from fedstate.state import leaves, nests
from fedstate.state.clients.packing import Packing
from fedstate.state.clients.states import WEIGHT_PARTS
from fedstate.state.validation import Template


class Exchange:
    """Tries the algorithm once in NumPy, to learn the form of what it sends and keeps.

    Args:
        ops: The clients' backend, whose dtypes count.
        algorithm: The algorithm.
        optimizer: The clients'.
        rule: The server's aggregator.
        shared: The types of the weights that the server trains, by name and in its order.
        population: The number of clients that have rows.

    Attributes:
        sent: The form of each thing that a client sends besides its weights.
        kept: That of each part of its state.
        broadcast: That of each part of the server's state which it receives.
        has_own_model: Whether clients train a second model, for themselves.

    Raises:
        ValueError: The algorithm would be wrong with this optimizer or rule.
    """

    def __init__(
        self,
        ops: Backend,
        algorithm: Algorithm,
        optimizer: LocalOptimizer,
        rule: Aggregator,
        shared: Mapping[str, Spec],
        population: int,
    ) -> None:
        self.algorithm, self.optimizer, self.names = algorithm, optimizer, tuple(shared)
        self._ops, self._rule, self._population = ops, rule, population
        algorithm.check(optimizer)
        _refuse_unfit_rule(algorithm, rule)
        specs = tuple(shared.values())
        x = self.vector(NUMPY, NUMPY.zeros(specs))
        one = np.ones((), max(map(ops.dtype, x.arrays.values())))
        with NUMPY.computing_on(()):
            server, own = self.first_state(NUMPY.zeros(specs)), algorithm.client_state(x)
            self._server, self.kept = self._packings(server), self._packings(as_plain(own))
            view = ClientView(NUMPY, x, as_parts(NUMPY, server), own, one, one, optimizer)
            self.has_own_model = algorithm.own_direction(view) is not None
            full = x if algorithm.needs_full_gradient else None
            reply = algorithm.reply(view._replace(full_gradient=full), x)
        self.sent = self._packings(as_plain(dict(reply.sent)))
        self.broadcast = list(self._server.values()) if algorithm.broadcasts_state else []
        self._refuse_unfit_parts(set(reply.state))

    def vector(self, ops: Backend, weights: Sequence[Array]) -> Vector:
        """The shared weights, in working dtypes."""
        wide = (ops.cast(x, self._ops.working_dtype(ops.dtype(x))) for x in weights)
        return Vector(ops, dict(zip(self.names, wide, strict=True)))

    def first_state(self, weights: Sequence[Array]) -> Parts:
        """The server's, for these shared weights."""
        x = self.vector(NUMPY, list(map(leaves.to_numpy, weights)))
        state = as_plain(self.algorithm.server_state(x, self.optimizer))
        return conformed(NUMPY, state, self._packings(state), "server_state")

    def resumed(self, found: Nest, weights: Sequence[Array]) -> Parts:
        """A state's `algorithm_state`, checked, or the first if it has none."""
        if not nests.leaves_of(found):
            return self.first_state(weights) if self._server else {}
        blank = {name: x.part(NUMPY.zeros(x.specs)) for name, x in self._server.items()}
        template = Template(blank, "algorithm_state")
        subject = f"the state does not fit {self.algorithm!r}; sim.initialize(state.model) does"
        state: Parts = template.structure.unflatten(template.match(found, subject))
        return state

    def refuse_forgotten_clients(self, memory: Parts, weights: Sequence[Array]) -> None:
        """For a state without client states. A memory that sums theirs must not have moved."""
        if not (self.kept and "sum" in self.algorithm.sends.values()):
            return
        first, found = map(nests.leaves_of, (self.first_state(weights), memory))
        if not any(map(np.any, first)) and any(leaves.to_numpy(x).any() for x in found):
            raise ValueError(
                f"the state has the server's memory of {self.algorithm!r} but not the clients', "
                "which would bias the model. Start both afresh with sim.initialize(state.model)."
            )

    def channels(self, of_model: Sequence[Channel]) -> list[Channel]:
        """The model's, of which the first is the trainable one, and then the algorithm's."""
        trainable, *others = of_model
        if self.algorithm.sends.get(DELTA) == "sum":
            trainable = trainable._replace(aggregator=Mean(weighted=False))
        for name, packing in self.sent.items():
            if name != DELTA:
                is_sum = self.algorithm.sends[name] == "sum"
                rule = Mean(weighted=False) if is_sum else guard_of(self._rule)
                specs = self._ops.working_specs(packing.specs)
                others.append(Channel(_channel(name), specs, rule))
        return [trainable, *others]

    def inputs(self, inputs: ServerInputs, state: Parts) -> ServerInputs:
        own = {_channel(name): ChannelState(None) for name in self.sent if name != DELTA}
        return inputs._replace(channels=inputs.channels | own, algorithm_state=state)

    def sent_channels(self, ops: Backend, sent: Parts) -> dict[str, list[Array]]:
        """A client's `Reply.sent`, by channel."""
        plain, channels = conformed(ops, as_plain(sent), self.sent, "reply"), {}
        for name, part in plain.items():
            arrays = (
                [part[k] for k in self.names] if name == DELTA else self.sent[name].arrays(part)
            )
            channels[_channel(name)] = [
                ops.cast(x, ops.working_dtype(ops.dtype(x))) for x in arrays
            ]
        return channels

    def blend(
        self, ops: Backend, inputs: ServerInputs, deltas: dict[str, list[Array]], clients: Array
    ) -> tuple[dict[str, list[Array]], Parts]:
        """As `fold.Blend`."""
        if private := self._rule.private_rule:
            clients = ops.cast(private.clients_per_round, ops.dtype(clients))
        deltas, weights = dict(deltas), inputs.channels[TRAINABLE].values or []
        own = {k: x.part(deltas.pop(_channel(k))) for k, x in self.sent.items() if k != DELTA}
        combined = self.vector(ops, deltas[TRAINABLE])
        received = {DELTA: combined, **as_parts(ops, own)}
        for name, how in self.algorithm.sends.items():
            if how == "sum":
                part = received[name]
                is_vector = isinstance(part, Vector)
                received[name] = part * (
                    clients if is_vector else ops.cast(clients, ops.dtype(part))
                )
        x, state = self.vector(ops, weights), as_parts(ops, inputs.algorithm_state)
        view = ServerView(ops, x, state, received, clients, self._population, self.optimizer)
        delta, state = self.algorithm.combine(view)
        if delta is not combined:
            fitted = combined.map(lambda old, new: ops.cast(new, ops.dtype(old)), delta)
            deltas[TRAINABLE] = list(fitted.arrays.values())
        return deltas, conformed(ops, as_plain(state), self._server, "combine")

    def _packings(self, parts: Parts) -> dict[str, Packing]:
        """Numbers take the 32 bits that every backend has, unless the weights have more."""

        def array(value: Nest) -> np.ndarray:
            if (found := leaves.as_array(value)) is None or found.dtype.kind not in "biuf":
                raise TypeError(
                    f"{self.algorithm!r} may send and keep only vectors and arrays of numbers, "
                    f"not a {type(value).__name__}"
                )
            if not dtypes.is_float(found.dtype):
                return np.asarray(found, dtypes.INT32)
            dtype = dtypes.FLOAT32 if type(value) is float else found.dtype
            return np.asarray(found, self._ops.working_dtype(dtype))

        def packing(part: Nest) -> Packing:
            is_named = isinstance(part, Mapping)
            return Packing.of(
                NUMPY, {k: array(x) for k, x in part.items()} if is_named else array(part)
            )

        return {name: packing(part) for name, part in parts.items()}

    def _refuse_unfit_parts(self, changed: set[str]) -> None:
        declared, sent = set(self.algorithm.sends) - {DELTA}, set(self.sent) - {DELTA}
        is_delta_whole = DELTA not in self.sent or set(self.sent[DELTA].names or ()) == {
            *self.names
        }
        for is_wrong, why in (
            (declared != sent, f"sends {sorted(sent)}, but lists {sorted(declared)} in `sends`"),
            (not is_delta_whole, "must send a vector of all shared weights as its delta"),
            (changed - set(self.kept), "replies with parts that its `client_state` lacks"),
            (set(self.kept) & set(WEIGHT_PARTS), f"may not name a part as one of {WEIGHT_PARTS}"),
        ):
            if is_wrong:
                raise ValueError(f"{type(self.algorithm).__name__} {why}")


def conformed(ops: Backend, parts: Parts, packings: Mapping[str, Packing], method: str) -> Parts:
    """Plain parts in their first dtypes, which arithmetic may have widened."""
    if parts.keys() != packings.keys():
        raise ValueError(f"`{method}` must give the parts {sorted(packings)}, not {sorted(parts)}")
    result = {}
    for name, packing in packings.items():
        part = parts[name]
        if (tuple(sorted(part)) if isinstance(part, Mapping) else None) != packing.names:
            raise ValueError(f"`{method}` gave {name!r} in another form than it had at first")
        arrays = [
            ops.cast(x, s.dtype) for x, s in zip(packing.arrays(part), packing.specs, strict=True)
        ]
        result[name] = packing.part(arrays)
        if (found := Packing.of(ops, result[name])) != packing:
            raise ValueError(f"`{method}` changed {name!r}: {packing.difference(found)}")
    return result


def _channel(name: str) -> str:
    return TRAINABLE if name == DELTA else f"sent/{name}"


def _refuse_unfit_rule(algorithm: Algorithm, rule: Aggregator) -> None:
    name, sends = type(algorithm).__name__, algorithm.sends
    if unknown := set(sends.values()) - {"mean", "sum"}:
        raise ValueError(f'`sends` of {name} must say "mean" or "sum", not {unknown.pop()!r}')
    if rule.private_rule and (others := [key for key in sends if key != DELTA]):
        raise ValueError(
            f"{name} sends {others[0]!r} besides the delta, which alone private_mean protects"
        )
    if type(rule) is not Mean and (sums := [key for key, how in sends.items() if how == "sum"]):
        raise ValueError(
            f"{name} needs the exact sum of each {sums[0]!r}, so it works only with mean(). Under "
            f"{rule!r} the server's memory would part from the clients' and bias the model."
        )
