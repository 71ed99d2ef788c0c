"""Argument checks, batches of observations, layers, distributions and optimizers."""
