"""Exports of a checkpoint for other runtimes."""
