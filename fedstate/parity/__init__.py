"""Runs one computation in several ways and measures how the results differ."""
