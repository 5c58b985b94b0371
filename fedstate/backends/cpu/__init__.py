"""NumPy and Numba on every core, for arrays in host memory."""
