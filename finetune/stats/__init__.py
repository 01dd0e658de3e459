"""Metrics, calibration and confidence bounds. Nothing here imports torch."""
