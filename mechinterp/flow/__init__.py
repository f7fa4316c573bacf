"""Looped flow-matching speech models: the network, its objective, its sampler and its features."""
