"""What one more empty run costs. Run as: tests/clusters/start.sh python THIS_FILE"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASES = [
    ("local", {}, 300),
    ("ray", {"address": os.environ["DLK_TEST_RAY"]}, 300),
    ("slurm", {"runs_per_job": 1000}, 300),
    ("slurm", {"runs_per_job": 1}, 15),
]


def train(launcher, settings, runs):
    """The seconds that a sweep takes with one run at a time, and the command's CPU seconds."""
    with tempfile.TemporaryDirectory() as scratch:
        config = {
            "_plugins": [str(Path(__file__).absolute().with_name("counter.py"))],
            "_launcher": {"_name": launcher, "config": settings},
            "root": {
                "_search": {"seed": f"range({runs})"},
                "config": {"save_dir": "runs", "threads": 1},
                "task": {"manager": {"_name": "counter"}},
            },
        }
        Path(scratch, "study.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "dlk", "train", "study.json", "--workers=1"]
        before, began = os.times(), time.monotonic()
        subprocess.run(command, cwd=scratch, check=True, capture_output=True)
        return time.monotonic() - began, sum(os.times()[2:4]) - sum(before[2:4])


for launcher, settings, more in CASES:
    (short, short_cpu), (long, long_cpu) = (train(launcher, settings, n) for n in (1, 1 + more))
    print(
        f"{launcher} {settings}: one run {short:.1f} s; each further run"
        f" {1000 * (long - short) / more:.0f} ms,"
        f" and {1000 * (long_cpu - short_cpu) / more:.1f} ms of the command's CPU;"
        f" load {os.getloadavg()[0]:.1f}"
    )
