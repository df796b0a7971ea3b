"""The `container` manager: runs an image's `/train`, and reads the metrics that it leaves."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, StrictBool

from dlk.credentials import redact
from dlk.errors import ConfigError
from dlk.managers import base
from dlk.managers.base import BaseManager, TrainerFailed, fault_in
from dlk.managers.container.engine import Engine, Mount
from dlk.managers.lines import LineSplitter
from dlk.managers.reports import EXAMPLE, read_metrics
from dlk.process import devices
from dlk.process.signals import Interrupted
from dlk.registry.placeholders import replaced
from dlk.runs import output
from dlk.runs.context import RunContext

MOST_OPTS_BYTES = 100_000
"""Linux takes at most 128 KiB in one argument."""

_INPUT_NAME = re.compile(r"\w[\w.-]*")
_FULL_SHM = re.compile("bus error|shared memory", re.IGNORECASE)


class ContainerManager(BaseManager):
    """Runs `/train --json ARGS` in an image, and reads its /output/metrics.json.

    `inputs` names files and folders to mount read-only; ARGS holds their paths, and `opts`.
    `command` replaces /train. `gpu` is true for all the visible GPUs, or how many.
    `shm_size`, such as "8g", is the size of /dev/shm, through which loader workers pass batches.
    """

    def __init__(
        self,
        context: RunContext,
        image: Annotated[str, Field(min_length=1)],
        command: str | list[str] = "/train",
        inputs: dict[str, Path] | None = None,
        opts: dict[str, Any] | None = None,
        gpu: StrictBool | NonNegativeInt = False,
        shm_size: Annotated[str, Field(pattern=r"^[1-9]\d*[kmgKMG][bB]?$")] | None = None,
    ) -> None:
        self.context, self.command, self.gpu = context, base.words_of(command), gpu
        self.inputs, self.opts, self.shm_size = _expanded(inputs), opts or {}, shm_size
        # The id that was checked, as the name may move to a new build during a sweep.
        self.image = context.record.values.get("task.manager.config.image", image)
        self._last_line = ""

    @classmethod
    def check_arguments(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        inputs, opts = _expanded(arguments.get("inputs")), arguments.get("opts") or {}
        faults = base.missing_inputs((f"inputs.{name}", path) for name, path in inputs.items())
        for name in inputs:
            if not _INPUT_NAME.fullmatch(name):
                hint = 'Use letters, digits, "_", "." and "-".'
                faults.append(fault_in("inputs", f'"{name}" cannot name a folder.', hint=hint))
        if len(json.dumps(opts)) > MOST_OPTS_BYTES:
            message = f"they take more than {MOST_OPTS_BYTES:,} bytes as JSON."
            faults.append(
                fault_in("opts", message, hint="Put them in a file, and name it in inputs.")
            )
        try:
            base.words_of(arguments.get("command", "/train"))
        except ConfigError as error:
            faults += error.faults
        try:
            with Engine() as engine:
                image = engine.image(arguments["image"])["Id"]
                if wanted := cls.gpus_wanted(arguments):
                    engine.gpu_request(wanted)
        except ConfigError as error:
            faults += error.faults
        except TrainerFailed as error:
            faults.append(fault_in("image", f"{error}"))
        if faults:
            raise ConfigError(*faults)
        # A run that failed for want of shared memory is the same run with more.
        return {"image": image, "inputs": inputs, "opts": opts, "shm_size": None}

    @classmethod
    def gpus_wanted(cls, arguments: Mapping[str, Any]) -> int:
        gpu = arguments.get("gpu", 0)
        return devices.ALL_GPUS if gpu is True else int(gpu)

    def fit(self, model: None = None, datamodule: None = None) -> None:
        context, folder = self.context, self.context.folder
        label, metrics_file = str(folder.path.resolve()), folder.output_dir / "metrics.json"
        context.resume(0, [])
        with Engine() as engine:
            # This process holds the run's lock, so any container of the run is a dead attempt's.
            if count := engine.remove_all(label):
                context.log(f"removed {count} container(s) that an earlier attempt left")
            folder.output_dir.mkdir(exist_ok=True)
            user = (engine.image(self.image).get("Config") or {}).get("User") or "0"
            if user.partition(":")[0] not in ("0", "root"):
                folder.output_dir.chmod(0o777)  # that user is nobody whom this machine knows
            status = self._run(engine, label)
        if status:
            metrics_file.unlink(missing_ok=True)  # only an interrupted attempt's may still hold
            why = " (killed, as when memory runs out)" if status == 137 else ""
            if status == 135 or _FULL_SHM.search(self._last_line):
                why = " (a bus error, as when shm_size is too small)"
            last = f": {self._last_line[:300]}" if self._last_line else ""
            raise TrainerFailed(f"the container exited with status {status}{why}{last}")
        if not metrics_file.is_file():
            raise TrainerFailed(f"the container wrote no /output/metrics.json. {EXAMPLE}")
        metrics = read_metrics(metrics_file, context)
        context.add_row(1, 0, metrics)
        self.check_monitor(metrics)
        context.keep_metrics(metrics)

    def _run(self, engine: Engine, label: str) -> int:
        context = self.context
        # A file keeps its name, as trainers tell formats by it.
        paths = {
            name: f"/input/{name}" if path.is_dir() else f"/input/{name}/{path.name}"
            for name, path in self.inputs.items()
        }
        mounts = [Mount(self.inputs[name].resolve(), path, True) for name, path in paths.items()]
        outside = str(context.folder.output_dir.absolute())  # what {output} was filled with
        command, opts = replaced([self.command, self.opts], lambda t: t.replace(outside, "/output"))
        args = {"inputs": paths, "opts": opts, "output": "/output", "seed": context.seed}
        arguments = ["--json", json.dumps(args)]
        context.log(f"running in {self.image}: {shlex.join([*command, *arguments])}")
        running = engine.running(
            self.image,
            command,
            arguments,
            label=label,
            mounts=[*mounts, Mount(context.folder.output_dir.resolve(), "/output", False)],
            environment={"OMP_NUM_THREADS": str(context.record.threads)},
            gpus=self._gpus(),
            shm_size=self.shm_size,
        )
        # A thread follows it, as the engine's calls block and a signal only sets a flag.
        with ThreadPoolExecutor(1) as thread, running as container:
            status = thread.submit(self._follow, engine, container)
            while not wait([status], 0.1).done:
                if context.stop_requested:
                    engine.stop(container)
                    wait([status], 5)  # for its last words
                    raise Interrupted
            return status.result()

    def _follow(self, engine: Engine, container: str) -> int:
        """Copy the container's output to the log and the terminal, and return its exit status."""
        splitter, folder = LineSplitter(), self.context.folder
        with open(folder.log_file, "a", encoding="utf-8") as log:
            for chunk in itertools.chain(engine.logs(container), [b""]):
                for line in (redact(each.rstrip("\r")) for each in splitter.split(chunk)):
                    self._last_line = line if line.strip() else self._last_line
                    print(line, file=log, flush=True)
                    with contextlib.suppress(OSError):  # a closed terminal must not cost the run
                        print(f"{folder.name} | {line}", file=output.terminal(), flush=True)
        return engine.wait(container)

    def _gpus(self) -> int | Sequence[str]:
        """The GPUs to ask for. The engine does not see the launcher's CUDA_VISIBLE_DEVICES."""
        ids = devices.listed_gpus()
        if not self.gpu or ids is None:
            return -1 if self.gpu is True else int(self.gpu)
        if len(ids) < self.gpu:
            visible = os.environ["CUDA_VISIBLE_DEVICES"]
            raise TrainerFailed(
                f'gpu is {json.dumps(self.gpu)}, but CUDA_VISIBLE_DEVICES is "{visible}".'
            )
        return ids if self.gpu is True else ids[: self.gpu]


def _expanded(inputs: Mapping[str, Path] | None) -> dict[str, Path]:
    return {name: path.expanduser() for name, path in (inputs or {}).items()}
