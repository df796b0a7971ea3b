"""The `steps` manager, for any framework or none."""
