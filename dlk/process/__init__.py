"""This process: its signals, seeds, cores, GPUs and imports. Nothing here imports torch."""
