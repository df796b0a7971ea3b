"""Which runs a sweep trains, and which it stops early."""
