"""Managers: each trains one run."""
