"""Datamodules for text, tagging, reranking and translation, and the files they read."""
