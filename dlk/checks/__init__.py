"""Everything that is verified before a run starts."""
