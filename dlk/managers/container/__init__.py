"""The `container` manager, for a trainer in any language."""
