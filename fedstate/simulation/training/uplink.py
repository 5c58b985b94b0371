"""A simulated client's delta on its way to the server, and the bytes that travel."""

from __future__ import annotations

from collections.abc import Iterable

from fedstate.algorithms.base import DELTA
from fedstate.backends import Array, draws, dtypes
from fedstate.backends.compiled import CompiledBackend
from fedstate.compression import Codec
from fedstate.server.exchange import Exchange
from fedstate.simulation.training.roles import Named, Roles, only
from fedstate.state.clients.packing import Packing

# The part of a client's state that has what its codec has left out so far.
REMAINDER = "remainder"


class Uplink:
    """Compresses each client's delta, if there is a codec.

    Attributes:
        sends_deltas: Whether clients send deltas, and not the weights that they trained.
        packings: The form of what a client keeps for it.
        bytes_up: What one client sends in a round.
        bytes_down: What it receives.
    """

    def __init__(
        self, ops: CompiledBackend, roles: Roles, exchange: Exchange, codec: Codec | None
    ) -> None:
        self._ops, self._codec, self._names = ops, codec, roles.shared
        if codec and exchange.algorithm.sends.get(DELTA) == "sum":
            raise ValueError(
                f"{type(exchange.algorithm).__name__} needs the exact sum of the deltas, which "
                "compression would change"
            )
        shared, others = only(roles.specs, roles.shared), only(roles.specs, roles.sent)
        # Rounded to half precision, the weights would lose a small delta.
        has_half = any(dtypes.is_half(spec.dtype) for spec in shared.values())
        self.sends_deltas = bool(codec) or has_half or DELTA in exchange.sent
        self.packings: dict[str, Packing] = {}
        if codec and codec.keeps_remainder:
            names, specs = (own := roles.packing(roles.shared)).names, own.specs
            self.packings[REMAINDER] = Packing(names, ops.working_specs(specs))
        if self.packings.keys() & exchange.kept.keys():
            raise ValueError(f"under top_k, an algorithm may not name a part {REMAINDER!r}")
        delta = _bytes_of([*ops.working_specs(tuple(shared.values())), *others.values()])
        self.bytes_up = codec.message_bytes(shared, others) if codec else delta
        self.bytes_up += _bytes_of(part for name, part in exchange.sent.items() if name != DELTA)
        self.bytes_down = _bytes_of([*shared.values(), *others.values(), *exchange.broadcast])

    def sent(
        self, delta: list[Array], remainder: Named | None, seed: Array
    ) -> tuple[list[Array], Named]:
        """What the server decodes, and the next remainder. `seed` is two words."""
        if self._codec is None:
            return delta, {}
        ops = self._ops
        if remainder is not None:
            delta = [x + remainder[name] for x, name in zip(delta, self._names, strict=True)]
        vectors = [ops.cast(ops.reshape(x, (-1,)), dtypes.FLOAT32) for x in delta]
        decoded = self._codec.received(ops, vectors, draws.words(ops, seed[0], seed[1]))
        pairs = zip(decoded, delta, strict=True)
        received = [ops.cast(ops.reshape(x, tuple(own.shape)), ops.dtype(own)) for x, own in pairs]
        left = zip(self._names, delta, received, strict=True) if remainder is not None else ()
        return received, {name: own - x for name, own, x in left}


def _bytes_of(parts: Iterable[Array]) -> int:
    return sum(part.nbytes for part in parts)
