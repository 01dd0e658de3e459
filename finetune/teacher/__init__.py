"""Labelling with a larger model, and serving a local model in front of it."""
