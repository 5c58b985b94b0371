"""Hostile clients for `Simulation(attack=...)`, to try robust rules on."""

from fedstate.attacks.base import Attack
from fedstate.attacks.informed import alie, inner_product, min_max
from fedstate.attacks.solitary import gaussian, label_flip, sign_flip

__all__ = ["Attack", "alie", "gaussian", "inner_product", "label_flip", "min_max", "sign_flip"]
