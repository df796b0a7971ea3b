"""What a run changes in its Python objects, saved so that it can go on as if it had never stopped.

`shapes` says what an object consists of, `tracker` finds and restores what has changed, and
`pickling` writes new objects down. Nothing here imports torch.
"""
