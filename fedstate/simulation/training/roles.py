"""Which of a model's weights train, which reach the server, and which stay with each client."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from fedstate.backends import Array, Nest
from fedstate.models.base import Model
from fedstate.server.layout import Layout
from fedstate.state.clients.packing import Packing

# Arrays by the names of the weights.
Named = dict[str, Array]


class Roles:
    """Each attribute but the last two lists names of weights, in the model's order.

    Attributes:
        names: All.
        trainable: Those that gradients change.
        non_trainable: The others.
        changing: The trainable ones, and the others that training changes.
        personal: The changing ones that stay with each client.
        shared: The trainable ones that are not personal.
        sent: The other changing ones that are not personal.
        specs: Each weight's type.
        layout: The ways of `shared` and `sent` through a round.
    """

    def __init__(self, model: Model, personal: Nest = None) -> None:
        first = model.template.structure.child(0).num_leaves
        self.names = model.names
        self.specs = dict(zip(self.names, model.template.specs, strict=True))
        self.trainable, self.non_trainable = self.names[:first], self.names[first:]
        self.changing = [*self.trainable, *(self.non_trainable[i] for i in model.updated)]
        chosen = self._chosen(model, personal)
        self.personal = [name for name in self.changing if name in chosen]
        whole, leaving = Layout.of_model(model.template), set(self.changing) - chosen
        trainable, others = (
            tuple(i for i in part if self.names[i] in leaving) for part in whole[1:3]
        )
        self.layout = Layout(whole.specs, trainable, others)
        self.shared, self.sent = ([self.names[i] for i in part] for part in (trainable, others))
        if not self.shared:
            raise ValueError(
                "every trainable weight is personal, so the clients would share nothing. To train "
                "each alone, use sim.fine_tune(sim.initialize())."
            )

    def named(self, leaves: Sequence[Array]) -> Named:
        return dict(zip(self.names, leaves, strict=True))

    def lists(self, weights: Mapping[str, Array]) -> tuple[list[Array], list[Array]]:
        """As a model takes them."""
        return [weights[k] for k in self.trainable], [weights[k] for k in self.non_trainable]

    def packing(self, names: Iterable[str]) -> Packing:
        ordered = tuple(sorted(names))
        return Packing(ordered, tuple(self.specs[name] for name in ordered))

    def _chosen(self, model: Model, personal: Nest) -> set[str]:
        is_several = isinstance(personal, Iterable) and not isinstance(personal, (str, type))
        chosen: set[str] = set()
        for part in personal if is_several else [] if personal is None else [personal]:
            if not (found := set(model.names_in(part)).intersection(self.changing)):
                name = getattr(part, "__name__", getattr(part, "name", part))
                raise ValueError(f"personal: the model has no weights that train in {name!r}")
            chosen |= found
        return chosen


def only(weights: Mapping[str, Array], names: Iterable[str]) -> Named:
    return {name: weights[name] for name in names}
