"""Slurm's commands, with what the test cluster lacks: accounting limits, and a partition with GPUs.

It is called by the command's name, and keeps its queue in slurm.json, in the working directory.
Each `squeue` for dlk's jobs runs the oldest to its end, unless the queue is `held`.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

command, *arguments = sys.argv[1:]
state = json.loads(Path("slurm.json").read_text())
queue = state["queue"]


def sbatch():
    is_test = "--test-only" in arguments
    script = "" if is_test else Path(arguments[-1]).read_text()
    flags = arguments if is_test else re.findall(r"^#SBATCH (.*)", script, re.M)
    options = dict(flag.lstrip("-").partition("=")[::2] for flag in flags)
    for key, name in {"partition": "SBATCH_PARTITION", "time": "SBATCH_TIMELIMIT"}.items():
        if name in os.environ and not (is_test and key in options):  # it wins over a script's lines
            options[key] = os.environ[name]
    size = int(re.match(r"0-(\d+)", options.get("array", "0-0"))[1]) + 1
    if len(queue) + size > state["limit"]:
        sys.exit(
            "sbatch: error: QOSMaxSubmitJobPerUserLimit\n"
            "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy"
        )
    state["tested" if is_test else "submitted"].append(options)
    if not is_test:
        number = str(len(state["submitted"]))
        ids = [f"{number}_{index}" for index in range(size)] if "array" in options else [number]
        queue.extend({"id": each, "name": options["job-name"], "script": script} for each in ids)
        print(f"Submitted batch job {number}")


def squeue():
    if queue and "--array" in arguments and not state["held"]:
        job = queue.pop(0)
        number, _, index = job["id"].partition("_")
        variables = {"SLURM_ARRAY_JOB_ID": number, "SLURM_ARRAY_TASK_ID": index} if index else {}
        environment = os.environ | variables | {"SLURM_JOB_ID": number}
        subprocess.run(["bash", "-c", job["script"]], env=environment, stdout=sys.stderr)
    for job in queue:
        print(job["name"], job["id"], "PENDING")


match command:
    case "sbatch":
        sbatch()
    case "squeue":
        squeue()
    case "scancel":
        queue.clear()
    case "sinfo":
        print("short* (null)\nlarge (null)\nlarge gpu:a100:4")
Path("slurm.json").write_text(json.dumps(state))
