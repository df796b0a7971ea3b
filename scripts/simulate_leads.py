#!/usr/bin/env python3
"""How often the leaderboard announces a lead among equal settings, and what lead it finds."""

from __future__ import annotations

import argparse
import random

from dlk.report.noise import weigh

SETTINGS = (2, 5, 20, 200)
SEEDS = (2, 3, 5, 10)


def share_announced(settings: int, seeds: int, lead: float, sweeps: int) -> float:
    """Scores are normal, with an sd of 1. The first setting is better than the rest by `lead`."""
    generator = random.Random(0)
    announced = 0
    for _ in range(sweeps):
        losses = [{seed: generator.gauss() for seed in range(seeds)} for _ in range(settings)]
        losses[0] = {seed: loss - lead for seed, loss in losses[0].items()}
        best, *others = sorted(losses, key=lambda each: sum(each.values()))
        announced += all(each.finding == "clear" for each in weigh(best, others))
    return announced / sweeps


def lead_found(settings: int, seeds: int, sweeps: int) -> float:
    """The lead that four sweeps in five announce, to about 3%."""
    low, high = 1.0, 10_000.0
    while high / low > 1.03:
        middle = (low * high) ** 0.5
        found = share_announced(settings, seeds, middle, sweeps) >= 0.8
        low, high = (low, middle) if found else (middle, high)
    return high


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=4000, help="for 2 settings; fewer for more")
    most = parser.parse_args().sweeps
    print("| settings |", " | ".join(f"{seeds} seeds" for seeds in SEEDS), "|")
    print("|---" * (len(SEEDS) + 1) + "|")
    for settings in SETTINGS:
        sweeps = max(most // 40, most * 2 // settings)
        cells = (
            f"{float(f'{lead_found(settings, seeds, sweeps):.2g}'):,g}"
            f" ({share_announced(settings, seeds, 0, sweeps * 5):.1%})"
            for seeds in SEEDS
        )
        print(f"| {settings} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
