"""What was done to each column, in a few lines."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from dlk.data.columns import Spec
from dlk.data.dates import holds_periods
from dlk.data.table import Table, listing, quote
from dlk.data.values import look_alikes


def describe_columns(specs: Mapping[str, Spec]) -> list[str]:
    """A line for each treatment, naming the columns that got it."""
    alike: dict[str, list[str]] = {}
    for name, spec in specs.items():
        alike.setdefault(_treatment(spec), []).append(name)
    lines = []
    for treatment, names in alike.items():
        # Whatever is left out is named, however many there are.
        few = len(names) <= 8 or treatment.startswith("left out")
        span = f"{listing(names[:2])} ... {listing(names[-1:])} ({len(names)} columns)"
        lines.append(f"{listing(names, 100) if few else span}: {treatment}")
    for group in look_alikes(specs):
        lines.append(f"the columns {listing(group)} look alike but are kept apart")
    for name, spec in specs.items():
        for group in look_alikes(spec.get("values", ())):
            lines.append(f"{listing([name])}: {listing(group)} look alike but are kept apart")
    return lines


def describe_unused(table: Table, known: Iterable[str]) -> list[str]:
    used = {table.find(name) for name in known}
    unused = [name for name in table.columns if name not in used]
    message = f"not used, as the preprocessing was fitted without them: {listing(unused)}"
    return [str(table.origin.fault(None, message))] if unused else []


def suggest_dates(train: Table, specs: Mapping[str, Spec], chosen: Iterable[str]) -> list[str]:
    settled = {train.find(name) for name in chosen}
    return [
        f"{quote(name)} looks like months, quarters or weeks: for a trend that goes on into later "
        f'ones, give the datamodule columns: {{{quote(name)}: "date"}}'
        for name, spec in specs.items()
        if spec["kind"] in ("category", "ignore")
        and name in train.columns.keys() - settled
        and holds_periods(train.columns[name])
    ]


def _treatment(spec: Spec) -> str:
    gaps = "; gaps take the mean, and NAME_missing marks them" if spec.get("gaps") else ""
    match spec["kind"]:
        case "number":
            return f"numbers, scaled to mean 0 and deviation 1{gaps}"
        case "date":
            order = f" ({spec['order']} first)" if spec["order"] else ""
            return f"dates{order}, as scaled time and the place in the year, week and day{gaps}"
        case "category" if spec["distinct"] > len(spec["values"]):
            return f"{spec['distinct']} categories, one-hot for the {len(spec['values'])} commonest"
        case "category":
            return f"{spec['distinct']} categories, one-hot"
        case "array":
            return f"arrays of shape {spec['shape']}, not scaled"
        case "sequence":
            return f"sequences, not scaled, padded to {spec['shape'][0]} and masked by NAME_mask"
        case "raw":
            return "numbers, not scaled"
    return f"left out, as it {spec['why']}"
