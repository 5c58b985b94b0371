"""`Server` and `aggregate`, and the round that they share with simulations and TFF."""
