import os
import random
import subprocess
import time
from pathlib import Path


def svm(C: float, seed=0):
    return {"val_loss": C, "given": seed, "note": "text"}


def curve(level, output):
    assert output == os.environ["DLK_OUTPUT"] and os.path.isdir(output)
    try:
        for epoch, loss in enumerate([3, 1, 2]):
            yield {"epoch": epoch, "val_loss": level + loss, "draw": random.random()}
    finally:
        open(f"{output}/closed", "w").close()


def echo(value):
    return value


def start():
    child = subprocess.Popen(["sleep", "600"])
    Path("pid").write_text(str(child.pid))
    raise OSError("it broke")


def pooled():
    from joblib import Parallel, delayed

    pids = Parallel(2)(delayed(os.getpid)() for _ in range(2))
    return {"val_loss": 1, "pid": pids[0]}


def hang():
    open("hanging", "w").close()
    time.sleep(600)
