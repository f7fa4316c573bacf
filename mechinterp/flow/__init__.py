"""Looped flow-matching models: the network, its adapters, training and evaluation."""
