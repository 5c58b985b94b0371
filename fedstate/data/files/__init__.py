"""The files in which federated data sets are published."""
