"""Calibrating and scoring a checkpoint, and reporting on it."""
