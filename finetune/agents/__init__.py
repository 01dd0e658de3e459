"""The remote client, the gate and its adapters, delegation and supervision. Nothing here imports torch."""
