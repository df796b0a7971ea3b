import importlib
import multiprocessing
import pathlib

import helper

TENS = 10


def late():
    return TENS + importlib.import_module("parts." + "late").HUNDREDS


if __name__ == "__main__":
    for file in map(pathlib.Path, ["train.py", "helper.py", "parts/late.py"]):
        file.write_text(file.read_text().replace("S = " + "1", "S = " + "2"))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print("val loss", helper.ONES + TENS + pool.apply(late))
