"""The settings of the trainer. Nothing here imports torch, so the launcher can read them at once."""
