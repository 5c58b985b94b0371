"""The Numba kernels. Importing them imports Numba, so that waits until arrays are aggregated."""
