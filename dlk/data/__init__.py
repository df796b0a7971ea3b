"""Readers of users' files, and the datamodules that batch them."""
