import jsonargparse
from seen import report

parser = jsonargparse.ArgumentParser()
parser.add_argument("--learning_rate", type=float, default=0.1)
parser.add_argument("--amp", type=bool, default=True)
parser.add_argument("--sizes", type=list[int], default=[8])
parser.add_argument("--name", type=str | None, default="plain")
report(**parser.parse_args().as_dict())
