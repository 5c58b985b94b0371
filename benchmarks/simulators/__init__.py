"""One module a simulator. `run(workload, enough)` calls `enough()` after each round."""
