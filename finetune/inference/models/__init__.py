"""Layer definitions for the native engines, one file for each model family."""
