"""Training: its options, splits, choice of layer and loop."""
