"""`dlk-train`, also known as `dlk train`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from dlk.cli.compare import Margin, SameValidation
from dlk.cli.version import Version
from dlk.errors import SweepFailed, printable

if TYPE_CHECKING:
    from dlk.runs.spec import RunResult


def _flag(name: str, text: str) -> Any:
    return Option(name, help=text)


def _value(name: str, metavar: str, text: str, **more: Any) -> Any:
    return Option(name, metavar=metavar, help=text, show_default=False, **more)


def train(
    config: Annotated[
        Path, Argument(metavar="CONFIG", help="A study's file, or a run or sweep folder.")
    ],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[PATH=VALUE]...", help="Set a value; it replaces a search over PATH."),
    ] = None,
    search: Annotated[
        list[str] | None, _value("--search", "PATH=LIST", "Add or replace an axis.")
    ] = None,
    ckpt: Annotated[
        str, _value("--ckpt", "CKPT", "Start from a checkpoint, a run's best or a sweep's winner.")
    ] = "",
    dry_run: Annotated[bool, _flag("--dry-run", "Print the plan and write nothing.")] = False,
    as_json: Annotated[bool, _flag("--json", "With --dry-run or --against: print JSON.")] = False,
    no_check: Annotated[
        bool, _flag("--no-check", "With --dry-run: skip components and data, and run no code.")
    ] = False,
    presets: Annotated[
        list[Path] | None, _value("--presets", "DIR", "Look for DIR/<kind>/<name>.hjson first.")
    ] = None,
    only: Annotated[str | None, _value("--only", "GLOB", "Train a subset, by name.")] = None,
    stage: Annotated[
        str | None, _value("--stage", "NAME", "Train one stage, and those that it needs.")
    ] = None,
    restart: Annotated[
        bool, _flag("--restart", "Set the old folders aside and start over.")
    ] = False,
    restart_stale: Annotated[
        bool, _flag("--restart-stale", "The same, for the stale runs alone.")
    ] = False,
    accept_stale: Annotated[
        bool, _flag("--accept-stale", "Keep the stale runs, as the change is harmless.")
    ] = False,
    debug: Annotated[
        bool, _flag("--debug", "A few batches of the first run, in this process; keep nothing.")
    ] = False,
    fail_fast: Annotated[bool, _flag("--fail-fast", "Start no new run after a failure.")] = False,
    workers: Annotated[
        int | None,
        _value("--workers", "N", "Runs side by side; by default one per core, or per GPU.", min=1),
    ] = None,
    fuse: Annotated[bool, _flag("--fuse", "Train compatible runs as one batched model.")] = False,
    no_share: Annotated[
        bool, _flag("--no-share", "Train each run from its first step, even if others begin alike.")
    ] = False,
    launcher: Annotated[
        str | None, _value("--launcher", "local|ray|slurm", "Where the runs execute.")
    ] = None,
    against: Annotated[
        Path | None,
        _value("--against", "A", "Train only the seeds that a verdict against A needs."),
    ] = None,
    margin: Margin = None,
    same_validation: SameValidation = False,
    stored_code: Annotated[
        bool, _flag("--stored-code", "For a run's folder: train with the code that it keeps.")
    ] = False,
    version: Version = False,
) -> None:
    """Train every run of a study that is not finished yet."""
    if (no_check or (as_json and not against)) and not dry_run:
        raise typer.BadParameter("--json and --no-check go with --dry-run.")
    if (margin is not None or same_validation) and not against:
        raise typer.BadParameter("--margin and --same-validation go with --against.")
    if against and (debug or fuse or only):
        raise typer.BadParameter("--against cannot be combined with --debug, --fuse or --only.")
    edits = [*(overrides or []), *([f"_launcher._name={launcher}"] if launcher else [])]
    if no_check:
        from dlk.cli.plan import show_unchecked

        show_unchecked(config, edits, search or [], presets or [], only, stage, as_json=as_json)
        return

    from dlk.cli.plan import show_checked
    from dlk.managers.base import TrainerFailed
    from dlk.sweep.stages import Stages
    from dlk.train import Train, make_sweep

    def make_train(more: Sequence[str]) -> Train:
        return Train(
            config,
            ckpt,
            workers,
            overrides=[*edits, *more],
            search=search or [],
            presets=presets or [],
            only=only,
            restart=restart,
            debug=debug,
            fail_fast=fail_fast,
            fuse=fuse,
            share=not no_share,
            restart_stale=restart_stale,
            accept_stale=accept_stale,
            stage=stage,
            stored_code=stored_code,
        )

    if against:
        from dlk.cli.against import sweep_beside, train_against
        from dlk.report.comparison import Side

        with sweep_beside(baseline := Side.of(against), make_train) as ours:
            if dry_run:
                show_checked(ours, as_json=as_json)
            else:
                train_against(
                    ours, baseline, margin, same_validation=same_validation, as_json=as_json
                )
        return
    sweep = make_sweep(make_train([]))
    if dry_run:
        show_checked(sweep, as_json=as_json)
        return
    is_staged = isinstance(sweep, Stages)
    try:
        results = sweep.run()
    except SweepFailed as failure:
        _show_results(failure.records, is_staged=is_staged)
        raise
    except TrainerFailed as failure:  # under --debug, where dlk's own traceback would tell nothing
        print(f"Failed: {failure}", file=sys.stderr)
        raise SystemExit(1) from None
    if debug:
        metrics = ", ".join(
            f"{key} {value:.4g}" for key, value in results[0].metrics.items() if value is not None
        )
        said = f"{results[0].name} runs, and nothing was kept. After a few batches: {metrics}"
        print(printable(said))
    else:
        _show_results(results, is_staged=is_staged)


def _show_results(results: "list[RunResult]", *, is_staged: bool) -> None:
    from rich.console import Console

    from dlk.report import leaderboard, table, terminal, typeset
    from dlk.runs.folder import RunFolder

    names: dict[Path, set[str]] = {}
    for result in results:
        path = RunFolder(result.path).save_dir
        path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        names.setdefault(path, set()).add(result.name)
    boards = [leaderboard.load(save_dir, some) for save_dir, some in names.items()]
    if is_staged:
        boards = [replace(board, stage=board.save_dir.name) for board in boards if board.settings]
    for part in [boards] if is_staged else [[board] for board in boards]:
        terminal.print_leaderboards(part, Console(), per_run=True, limit=30)
    last = boards[-1:] if is_staged else boards
    for board in (board for board in last if board.groups[1:]):
        # As `dlk table` has it: a cell's other runs count, although this command left them out.
        whole = replace(leaderboard.load(board.save_dir), stage=board.stage)
        print()
        typeset.print_tables(table.tabulate([whole]), Console())
