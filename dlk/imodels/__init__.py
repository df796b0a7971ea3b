"""LightningModules, one for each kind of task."""
