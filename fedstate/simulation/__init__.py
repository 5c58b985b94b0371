"""Simulated clients, trained and aggregated in compiled rounds."""
