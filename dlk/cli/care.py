"""`dlk status`, `dlk stop` and `dlk clean`."""

from __future__ import annotations

import datetime
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from dlk.cli.results import SaveDir, echo_notes, echo_text
from dlk.errors import ConfigError, Diagnostic, Place, did_you_mean, printable, some

if TYPE_CHECKING:
    from dlk.sweep.status import RunStatus, SweepStatus

_MOST_ROWS = 10
"""Of each state but running."""
_KILL_SECONDS = 15
"""How long `dlk stop` waits for a run's process to be killed, on whichever machine."""


def status(
    save_dir: SaveDir,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every run.")] = False,
) -> None:
    """Show what is running, where, how far, and the time left."""
    from dlk.files import to_json
    from dlk.sweep.status import read_or_refuse

    found = read_or_refuse(save_dir)
    if as_json:
        echo_text(f"{to_json(_as_json(found), indent=2)}\n")
    else:
        _echo([line for each in found for line in _lines(each)])
    echo_notes(str(fault.as_warning()) for each in found for fault in each.faults)


def stop(
    save_dir: SaveDir,
    only: Annotated[
        str | None, typer.Option("--only", metavar="GLOB", help="Stop these runs, by name.")
    ] = None,
    wait: Annotated[
        float,
        typer.Option("--wait", metavar="SECONDS", min=0, help="Then kill what has not saved."),
    ] = 60,
) -> None:
    """Stop a sweep as Ctrl-C would: its runs save, and the same command goes on from there."""
    from dlk.report.wording import counted
    from dlk.sweep import status

    found = status.read_or_refuse(save_dir)
    try:
        asked = status.stop(found, only)
    except OSError as error:
        raise ConfigError(f"{error.filename}: cannot be written: {error.strerror}.") from None
    commands = [command for each in found for command in each.commands if only is None]
    if not asked and only is not None:
        names = [run.name for _, run in status.active(found, None)]
        hint = f"{did_you_mean(only, names[:1000])}Those are: {some(names) or 'none'}."
        message = f'--only "{only}" matches no run that is running or queued.'
        raise ConfigError(Diagnostic(message, Place("command line"), hint))
    if not asked and not commands:
        _echo(["Nothing is running."])
        return
    running = [each.folder(run) for each, run in asked if run.state == "running"]
    _echo(
        [f"Stopping {counted(len(running), 'run')}; {len(asked) - len(running):,} will not start."]
    )
    lingering = status.wait_for_stop(save_dir, commands, running, wait)
    if hung := [folder for folder in running if folder.is_live()]:
        _echo([f"Killing {some([f.name for f in hung])}, which did not save within {wait:g} s."])
        for folder in hung:
            folder.request_stop(force=True)
    if lingering and (left := status.wait_for_stop(save_dir, commands, running, _KILL_SECONDS)):
        echo_notes([f"Still running: {some(left)}. `dlk status` shows where to end that by hand."])
        raise SystemExit(1)
    _echo(["Stopped. To go on, run the study's command again."])


def clean(
    save_dir: SaveDir,
    keep: Annotated[
        int, typer.Option("--keep", metavar="N", min=0, help="Spare each group's N best settings.")
    ] = 1,
    yes: Annotated[bool, typer.Option("--yes", help="Delete; without it, only list.")] = False,
) -> None:
    """Drop the checkpoints of finished runs that did not win. Every result stays."""
    from rich.filesize import decimal

    from dlk.report.alignment import as_lines
    from dlk.report.wording import counted
    from dlk.runs.folder import REPLACED, RunFolder
    from dlk.runs.plan import stages
    from dlk.sweep import cleaning

    if RunFolder(save_dir).is_run():
        hint = "Give its save_dir: what can go depends on the other runs."
        raise ConfigError(Diagnostic("is one run.", Place(str(save_dir)), hint))
    by_reason: dict[str, list[cleaning.Deletion]] = defaultdict(list)
    for item in cleaning.deletions(save_dir, keep):
        by_reason[item.kept_for].append(item)
    chosen = by_reason.pop("", [])

    def name(item: cleaning.Deletion) -> str:
        return os.path.relpath(item.run.folder.path, save_dir)

    def row(item: cleaning.Deletion) -> list[str]:
        inside = [str(place.relative_to(item.run.folder.path)) for place in item.places]
        return [name(item), decimal(cleaning.size_of(item.places)), ", ".join(inside)]

    _echo(as_lines([*map(row, chosen)]))
    _echo([f"Kept, as {why}: {some([*map(name, kept)])}." for why, kept in by_reason.items()])
    for aside in (folder / REPLACED for folder in (save_dir, *stages(save_dir))):
        if held := cleaning.size_of([aside]):
            _echo([f"Kept, for you to delete: {decimal(held)} of runs set aside in {aside}."])
    freed = decimal(cleaning.size(chosen))
    try:
        chosen = cleaning.drop(chosen) if yes else chosen
    except OSError as error:
        raise ConfigError(f"{error.filename}: cannot be deleted: {error.strerror}.") from None
    counts = Counter("checkpoints" if item.is_own else "branch points" for item in chosen)
    what = " and ".join(f"the {kind} of {counted(n, 'run')}" for kind, n in counts.items())
    if not chosen:
        _echo(["Nothing to drop."])
    elif yes:
        _echo([f"Dropped {what}, {freed}."])
    else:
        _echo([f"--yes drops {what}, {freed}. Nothing has been deleted."])


def _as_json(found: Sequence[SweepStatus]) -> dict[str, object]:
    return {
        "counts": sum((Counter(each.counts) for each in found), Counter()),
        "seconds_left": next((s.seconds_left for s in found if s.seconds_left is not None), None),
        "commands": [
            {"host": c.host, "pid": c.pid, "launcher": c.launcher, "stage": each.stage}
            for each in found
            for c in each.commands
        ],
        "runs": [vars(run) for each in found for run in each.runs],
    }


def _lines(status: SweepStatus) -> Iterator[str]:
    from dlk.report.alignment import as_lines

    counts = status.counts
    summary = ", ".join(f"{count:,} {state}" for state, count in counts.items()) or "not begun"
    left = "" if status.seconds_left is None else f"; about {_clock(status.seconds_left)} left"
    yield f"{f'Stage {status.stage}: ' if status.stage else ''}{summary}{left}"
    for command in status.commands:
        yield f"  dlk-train is process {command.pid} on {command.host} ({command.launcher})"
    rows: list[list[str]] = []
    for state in (state for state in counts if state not in ("done", "pruned")):
        runs = [run for run in status.runs if run.state == state]
        shown = runs if state == "running" else runs[:_MOST_ROWS]
        rows += map(_cells, shown)
        if more := counts[state] - len(shown):
            rows.append([f"and {more:,} more" if shown else f"{more:,} to be proposed", state])
    yield from (f"  {line}" for line in as_lines(rows))
    if counts.keys() & {"dead", "interrupted", "waiting"}:
        dead = "A dead run's process was killed. " * ("dead" in counts)
        yield f"  {dead}To finish, run the study's command again."


def _cells(run: RunStatus) -> list[str]:
    where = " ".join(filter(None, (run.host, run.job and f"job {run.job}")))
    how_far = [f"step {run.step}"] * (run.step is not None)
    how_far += [f"{run.fraction:.0%}"] if run.fraction is not None else []
    metric = "" if run.metric is None else f"{run.monitor} {run.metric:.4g}"
    times = [f"for {_clock(run.seconds)}"] if run.state == "running" and run.seconds else []
    times += [] if run.seconds_left is None else [f"{_clock(run.seconds_left)} left"]
    last = ", ".join(times) or (run.error or "").partition("\n")[0][:80]
    return [run.name, run.state, where, ", ".join(how_far), metric, last]


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _echo(lines: Sequence[str]) -> None:
    for line in lines:
        typer.echo(printable(line))
