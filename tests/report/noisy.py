"""A score with noise from the seed. Tests edit its constants, as a user edits a model."""

import random
import sys

GAIN = 0
STREAM = 1


def train(seed, width=1):
    with open("calls.txt", "a") as calls:
        print(GAIN, seed, file=calls)
    return {"val_loss": 10 - GAIN - width + random.Random(f"{STREAM} {seed}").gauss(0, 0.1)}


if __name__ == "__main__":
    print(f'{{"val_loss": {train(int(sys.argv[2]))["val_loss"]}}}')
