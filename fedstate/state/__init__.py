"""`ModelWeights`, `ServerState`, the validator and the swap."""
