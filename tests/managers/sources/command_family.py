import os
import subprocess
import sys
import time
from pathlib import Path

out = os.environ["DLK_OUTPUT"]
child = subprocess.Popen(["sleep", "600"])
daemon = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True)
Path(out, "pids").write_text(f"{os.getpid()} {child.pid} {int(daemon)}")
level = float(sys.argv[-1])
for _ in range(3):
    print("val loss", level)
if level > 1:
    time.sleep(600)
