"""Starts a script with the flags that follow it, as torchrun does."""

import argparse
import subprocess
import sys

parser = argparse.ArgumentParser()
parser.add_argument("--name")
parser.add_argument("script")
parser.add_argument("flags", nargs=argparse.REMAINDER)
args = parser.parse_args()
assert args.name == "launcher"
sys.exit(subprocess.call([sys.executable, args.script, *args.flags]))
