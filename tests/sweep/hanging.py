"""A `steps` trainer that starts a fork and a program, and then hangs in native code."""

import ctypes
import multiprocessing
import os
import subprocess
import time
from pathlib import Path


def make(hyperparameters):
    def step():
        if not Path("pids").exists():
            fork = multiprocessing.Process(target=time.sleep, args=(300,))
            fork.start()
            program = subprocess.Popen(["sleep", "300"])
            Path("new").write_text(f"{os.getpid()} {fork.pid} {program.pid}")
            Path("new").rename("pids")
            while True:
                ctypes.PyDLL(None).sleep(300)
        return {"val_loss": 1}

    return step
