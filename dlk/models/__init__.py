"""Networks. Each is called with a batch, and returns logits or values."""
