"""The run folder: its state, lock, identity and history. The only code that knows the layout."""
