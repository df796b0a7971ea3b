"""Each run as one entry in a dashboard, whatever trains it. Nothing here imports torch."""
