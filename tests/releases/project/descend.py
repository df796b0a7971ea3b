import argparse
import json

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
lr = parser.parse_args().lr
for epoch in range(3):
    print(json.dumps({"epoch": epoch, "val_loss": (1 - lr) ** epoch}))
