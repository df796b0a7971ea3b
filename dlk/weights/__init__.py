"""Checkpoint files: writing, finding, starting from and predicting with them."""
