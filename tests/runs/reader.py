"""A function and a script whose score is what a statement of the test's makes it."""

import json
import os
import sys
from pathlib import Path


def train(does, width=1):
    names = {"os": os, "Path": Path, "width": width, "score": 1}
    exec(does, names)
    return {"val_loss": float(names["score"]) / width}


if __name__ == "__main__":
    options = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
    print(json.dumps(train(options["--does"], int(options.get("--width", 1)))))
