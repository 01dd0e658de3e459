"""Files, parsing, text clean-up and processes. Nothing here imports torch."""
