"""PyTorch modules and losses behind `Model`."""
