"""Time and memory of preparing a large table: python scripts/bench_tables.py [ROWS]. Linux only."""

import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import pandas as pd


def write(folder: Path, rows: int) -> list[Path]:
    """Sixteen columns of numbers, two of categories, an id and a label."""
    chance = np.random.default_rng(0)
    frame = pd.DataFrame({f"x{i}": chance.normal(50, 20, rows).round(4) for i in range(16)})
    frame.loc[::9, "x0"] = np.nan
    frame["id"] = np.arange(rows)
    frame["city"] = chance.choice([f"city {i}" for i in range(100)], rows)
    frame["plan"] = chance.choice(["basic", "plus", "family"], rows)
    frame["label"] = chance.choice(["stayed", "left"], rows)
    frame.to_csv(folder / "table.csv", index=False)
    frame.to_json(folder / "table.jsonl", orient="records", lines=True)
    frame.to_parquet(folder / "table.parquet")
    print(f"{rows:,} rows; {frame.memory_usage(deep=True).sum() / 1e6:.0f} MB as a DataFrame")
    return sorted(folder.iterdir())


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def measure(path: Path) -> None:
    import torch

    from dlk.data.basic import Basic

    before, start = megabytes("VmRSS"), time.process_time()
    data = Basic.read(str(path), {})
    rows = Basic(data).splits["train"]
    seconds = time.process_time() - start
    peak, kept = megabytes("VmHWM") - before, megabytes("VmRSS") - before
    indices = torch.randint(len(rows), (32,))
    again = timeit.timeit(lambda: Basic(data), number=1000) * 1000
    batch = timeit.timeit(lambda: rows.take(indices), number=1000) * 1000
    print(
        f"{path.name}: file {path.stat().st_size / 1e6:.0f} MB, peak +{peak:.0f} MB, "
        f"kept +{kept:.0f} MB, {seconds:.1f} CPU s; a later run {again:.0f} us, "
        f"a batch of 32 {batch:.0f} us"
    )


def main() -> None:
    argument = sys.argv[1] if len(sys.argv) > 1 else "1000000"
    if not argument.isdigit():
        measure(Path(argument))
        return
    with tempfile.TemporaryDirectory() as folder:
        for path in write(Path(folder), int(argument)):
            # A process each, so that one's peak does not hide the next.
            subprocess.run([sys.executable, __file__, str(path)], check=True)


if __name__ == "__main__":
    main()
