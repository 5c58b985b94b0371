"""Any framework's model as pure functions of arrays, behind `Model`."""

from fedstate.models.base import Batch, Model, Step, Traits
from fedstate.models.jax_function import from_jax

__all__ = ["Batch", "Model", "Step", "Traits", "from_jax"]
