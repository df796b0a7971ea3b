"""What every Python that a run starts finds first on its path."""
