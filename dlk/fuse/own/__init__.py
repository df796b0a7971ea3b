"""`--fuse` for any LightningModule.

Each run has its own Trainer, in a thread of its own (`turns`), so its hooks, callbacks and files
are those of a solo run. Only the steps are shared: the `group` collects the batches that the loops
offer, and a `cohort` of like runs takes them under vmap, on a `standin` for their modules. What the
step logs goes on a `tape`, which each run then plays to its own module.
"""
