"""The user's code and what it reads: finding it, serving it to runs, storing and comparing it."""
