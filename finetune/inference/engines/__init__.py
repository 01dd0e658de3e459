"""Implementations of `Engine`."""
