import argparse

from seen import report

first = argparse.ArgumentParser(add_help=False)
first.add_argument("--name", default="plain")
named, rest = first.parse_known_args()

parser = argparse.ArgumentParser()
parser.add_argument("--learning-rate", type=float, default=0.1)
parser.add_argument("--amp", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--sizes", type=int, nargs="+", default=[8])
report(**vars(named), **vars(parser.parse_args(rest)))
