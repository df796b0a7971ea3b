"""Name to class, constructor to schema, block to object."""

from dlk.registry.catalog import register

__all__ = ["register"]
