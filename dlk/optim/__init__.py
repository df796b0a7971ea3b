"""Optimizers, schedulers and losses."""
