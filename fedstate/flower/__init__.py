"""A strategy for Flower's `flwr.serverapp`."""

import sys

from fedstate.settings import import_extra

if sys.version_info < (3, 11):
    raise ImportError("fedstate.flower needs Flower 1.42, which needs Python 3.11 or newer")
import_extra("flwr", "flower")

from fedstate.flower.presets import fed_adam  # noqa: E402
from fedstate.flower.records import views_of  # noqa: E402
from fedstate.flower.strategy import Strategy  # noqa: E402

__all__ = ["Strategy", "fed_adam", "views_of"]
