"""`--fuse`: runs that share an architecture take their steps together, under `torch.vmap`.

`fuser` is the way in. `plan` sorts a sweep's runs into groups, by their configs (`rules`) and by
a `trial`. In a `group`, each `run` has its own Trainer and thread, so its hooks, callbacks and
files are those of a solo run. Only the `steps` are shared: a `vmap_batch` takes them on a `stack`
of the runs' weights and a `proxy` for their modules. What a step logs is `recorded`, and each run
replays it to its own module. `shared` watches the objects that the runs have in common.

A `plain` run, all of whose components are dlk's, does without the Trainer and the proxy: it has
a loop of its own, takes its steps in `lockstep`, and gives its checkpoints a Trainer's `layout`.
"""
