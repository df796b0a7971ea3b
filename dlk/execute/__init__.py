"""The worker's side: build a run's objects, and train it under its lock."""
