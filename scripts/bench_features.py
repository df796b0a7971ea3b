"""What 24 probes on a frozen encoder cost: python scripts/bench_features.py FOLDER [MODEL].

FOLDER holds train.csv, dev.csv and test.csv with the columns text and label, as does the data/sst2
of scripts/prepare_language.py. Each line is a whole command, unless it says "without start-up".
Training through the encoder would take hours, so it is projected from one epoch. Not for Windows.
"""

import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EPOCHS = 5
SEARCH = {"optimizer.lr": [0.0003, 0.001, 0.003, 0.01, 0.03, 0.1], "seed": [0, 1, 2, 3]}
PROBES = 24


def encode_by_hand(folder: str, name: str) -> None:
    """One pass, in batches of similar length, into a pickle that `basic` reads."""
    import pandas as pd
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, network = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    data, began = {}, time.monotonic()
    for split in ("train", "dev", "test"):
        table = pd.read_csv(Path(folder, f"{split}.csv"))
        texts = table["text"].tolist()
        vectors = torch.empty(len(texts), network.config.hidden_size)
        for rows in torch.tensor(list(map(len, tokenizer(texts)["input_ids"]))).argsort().split(64):
            chosen = [texts[row] for row in rows]
            batch = tokenizer(chosen, padding=True, truncation=True, return_tensors="pt")
            with torch.no_grad():
                states, mask = network(**batch)[0], batch["attention_mask"][..., None]
            vectors[rows] = (states * mask).sum(1) / mask.sum(1)
        data[split] = {"x": vectors.numpy(), "label": table["label"].to_numpy()}
    Path("seconds").write_text(str(time.monotonic() - began))
    Path("by_hand.pkl").write_bytes(pickle.dumps({"data": data}))


def timed(what: str, *arguments: str) -> tuple[float, float]:
    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    wall, used = time.monotonic(), cpu()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    wall, used = time.monotonic() - wall, cpu() - used
    encodes = "; it encoded" * ("Encoding" in done.stderr)
    print(f"{what}: {wall:.1f} s, {used:.1f} CPU s{encodes}", flush=True)
    return wall, used


def train(what: str, root: dict, *flags: str) -> tuple[float, float]:
    Path("study.json").write_text(json.dumps({"root": root}))
    shutil.rmtree("runs", ignore_errors=True)
    return timed(what, "-m", "dlk", "train", "study.json", "save_dir=runs", *flags)


def study(data_path: str, datamodule: dict, model: dict, epochs: int, **config: object) -> dict:
    task = {
        "datamodule": datamodule,
        "manager": {"_name": "lightning", "config": {"max_epochs": epochs}},
        "imodel": {"_name": "classifier", "model": model, "optimizer": {"_name": "adamw"}},
    }
    return {"config": {"data_path": data_path, **config}, "task": task}


def main(folder: str, name: str = MODEL) -> None:
    from transformers import AutoConfig

    from dlk import hub

    folder, script = os.path.abspath(folder), os.path.abspath(__file__)
    name = os.path.abspath(name) if os.path.isdir(name) else name
    hub.digest(name)  # downloads it, which no line should pay for
    body = AutoConfig.from_pretrained(name).model_type
    linear = {"_name": "mlp", "config": {"hidden": []}}
    text = {"_name": "text", "config": {"encoder": name}}
    probes = study(folder, text, linear, EPOCHS) | {"_search": SEARCH}
    by_hand = study("by_hand.pkl", {"_name": "basic"}, linear, EPOCHS) | {"_search": SEARCH}
    whole = {"_name": "pretrained", "config": {"name": name}}
    through = study(folder, {"_name": "text"}, whole, 1, freeze=[body])
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["DLK_CACHE"] = scratch
        one_pass = timed("one pass, by hand", script, "--by-hand", folder, name)
        bare = float(Path("seconds").read_text())
        print(f"that pass without start-up: {bare:.1f} s", flush=True)
        on_those = train("probes on those vectors", by_hand)
        first = train("probes with `encoder`", probes)
        train("a later command", probes)
        train("a later command, --fuse", probes, "--fuse")
        train("one epoch through the frozen encoder", through, "manager.limit_test_batches=1")
        [record] = Path("runs").glob("*/run.json")
        epoch = json.loads(record.read_text())["elapsed"]
        print(f"that epoch without start-up: {epoch:.1f} s")
    for index, clock in enumerate(("wall", "CPU")):
        ours, manual = first[index], one_pass[index] + on_those[index]
        print(
            f"{clock}: the probes cost {ours / one_pass[index]:.2f}x one pass, "
            f"and {ours / manual:.2f}x precomputing by hand"
        )
    projected = PROBES * EPOCHS * epoch
    print(
        f"wall: {first[0] / bare:.2f}x the pass without start-up; {PROBES * EPOCHS} epochs through "
        f"the encoder would take {projected:,.0f} s, {projected / first[0]:.0f}x as long"
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--by-hand"]:
        encode_by_hand(*sys.argv[2:])
    elif len(sys.argv) in (2, 3):
        main(*sys.argv[1:])
    else:
        sys.exit(__doc__)
