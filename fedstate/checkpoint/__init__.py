"""States in files that survive a crash. docs/checkpoints.md gives the format."""

from fedstate.checkpoint.container import CorruptCheckpointError
from fedstate.checkpoint.files import load, save
from fedstate.checkpoint.manager import Manager

__all__ = ["CorruptCheckpointError", "Manager", "load", "save"]
