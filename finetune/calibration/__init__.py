"""Fitting temperatures, thresholds, sparse features and quantization margins to a trained model."""
