"""Kernels, caches and compilation that the native engines share."""
