"""Smaller messages for clients' deltas. docs/deployment.md gives their format."""

from fedstate.compression.codec import Codec
from fedstate.compression.decoding import decode
from fedstate.compression.quantization import quantize
from fedstate.compression.sparsification import top_k

__all__ = ["Codec", "decode", "quantize", "top_k"]
