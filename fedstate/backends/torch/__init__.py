"""PyTorch, on one device."""
