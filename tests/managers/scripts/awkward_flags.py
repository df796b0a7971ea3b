import argparse
import os

from seen import report

parser = argparse.ArgumentParser()
parser.add_argument("--naive", type=bool, default=True)
parser.add_argument("--word", type=lambda text: text == "yes" or text == "true", default=False)
parser.add_argument("--count", type=int, choices=[0, 1], default=1)
parser.add_argument("--flip", action="store_true", default=True)
parser.add_argument("--keep", dest="flip", action="store_false")
parser.add_argument("--shuffle", action="store_false")
parser.add_argument("--stuck", action="store_true", default=True)
parser.add_argument("--text", default="True")
parser.add_argument("--tags", action="append", default=[])
parser.add_argument("--steps", type=lambda text: [*map(int, text.split(","))], default=[1])
parser.add_argument("--whole", type=lambda text: int(float(text)), default=1)
parser.add_argument("--depth", type=int, default=8)
parser.add_argument("--norm", choices=["batch", "layer"], default="batch")
parser.add_argument("-n", type=int)
parser.add_argument("--seed", type=int, default=7)
parser.add_argument("--token", default=os.environ.get("HUB_TOKEN"))
parser.add_argument("--save", default="models/best.pt")
parser.add_argument("--log-dir", "--output-dir", default="logs")
parser.add_argument("--output", choices=["logits", "probs"], default="logits")
parser.add_argument("--tag", type=lambda text: int(text) if text[0].isdigit() else text)
parser.add_argument("--data-dir", default="data")
parser.add_argument("--model-path", default="bert-base")
report(**vars(parser.parse_known_args()[0]))
