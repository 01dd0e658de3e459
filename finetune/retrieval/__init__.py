"""Embeddings and search, on sentence-transformers' format, so that a decision can cite its rule."""
