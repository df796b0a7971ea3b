"""Writes a curve in some format into its working directory, and prints it too, rounded."""

import json
import sys
import time
from pathlib import Path

kind, level = sys.argv[1], float(sys.argv[-1])
rows = []
if kind == "events":
    from tensorboard.summary import Writer

    writer = Writer("logs")
Path("logs").mkdir(exist_ok=True)
Path("logs/predictions.csv").write_text("id,label\n1,2\n")
for step, loss in enumerate([0.75, 0.25, 0.5], 1):
    rows += [{"step": step, "val_loss": level + loss}, {"step": step, "val_acc": step}]
    print(f"val loss {level + loss:.0f}")
    if kind == "events":
        writer.add_scalar("val_loss", level + loss, step)
        writer.add_scalar("val_acc", step, step)
        writer.flush()
    elif kind == "csv":
        names = ["step", "val_acc", "val_loss"]
        cells = [names, *([str(row.get(name, "")) for name in names] for row in rows)]
        Path("logs/metrics.csv").write_text("".join(",".join(each) + "\r\n" for each in cells))
    elif kind == "jsonl":
        Path("logs/log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        Path(f"logs/checkpoint-{step}").mkdir()
        state = Path(f"logs/checkpoint-{step}/trainer_state.json")
        state.write_text(json.dumps({"log_history": rows}))
if level > 1:
    time.sleep(600)
