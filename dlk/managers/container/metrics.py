"""The `metrics.json` that a container leaves in its output folder."""

from __future__ import annotations

import json
import math
from pathlib import Path

from dlk.managers.container.engine import ContainerFailed

MOST_BYTES = 1_000_000
_EXAMPLE = 'It should be like {"val_loss": 0.3}.'


def read_metrics(file: Path) -> tuple[dict[str, float], list[str]]:
    """Its numbers, with NaN for null, and the keys that hold something else."""
    if not file.is_file():
        raise ContainerFailed(f"the container wrote no /output/metrics.json. {_EXAMPLE}")
    if file.stat().st_size > MOST_BYTES:
        raise ContainerFailed(f"{file} is larger than {MOST_BYTES:,} bytes. {_EXAMPLE}")
    try:
        found = json.loads(file.read_text(encoding="utf-8-sig"), parse_int=float)
    except (ValueError, RecursionError) as error:
        raise ContainerFailed(f"{file} is not JSON in UTF-8: {error}. {_EXAMPLE}") from None
    if not isinstance(found, dict):
        raise ContainerFailed(f"{file} holds no JSON object. {_EXAMPLE}")
    found = {key: math.nan if value is None else value for key, value in found.items()}
    metrics = {key: value for key, value in found.items() if isinstance(value, float)}
    return metrics, [key for key in found if key not in metrics]
