"""`--fuse` for any LightningModule.

Each run has its own Trainer, in its own `run_thread`, so its hooks, callbacks and files
are those of a solo run. Only the steps are shared: the `group` collects the batches that the loops
offer, and a `vmap_batch` of like runs takes them under vmap, on a `proxy` for their modules. What
the step logs is `recorded`, and each run then replays it to its own module.
"""
