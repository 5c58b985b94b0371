"""A strategy for Flower's `flwr.serverapp`."""

from fedstate.settings import import_extra

import_extra("flwr", "flower")

from fedstate.flower.presets import fed_adam  # noqa: E402
from fedstate.flower.records import views_of  # noqa: E402
from fedstate.flower.strategy import Strategy  # noqa: E402

__all__ = ["Strategy", "fed_adam", "views_of"]
