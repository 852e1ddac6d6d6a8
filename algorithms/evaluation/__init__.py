"""Measuring a model on held-out examples."""
