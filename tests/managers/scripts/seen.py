"""Stands for training: it notes what the script's parser has given it."""

import json


def report(**values):
    with open("seen.jsonl", "a") as file:
        print(json.dumps(values), file=file)
    print("val loss 1")
