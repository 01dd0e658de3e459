"""The decision model: its tokens, head, forward pass and checkpoint."""
