"""Stored formats and base model references. Nothing here imports torch."""
