"""What to be wary of in one group's ranking."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dlk.report.columns import ValueColumn, short_path
from dlk.report.leaderboard import UNFINISHED, Leaderboard, Setting
from dlk.report.wording import counted, group_text, setting_text, stat_text, value_text
from dlk.runs.grouping import MISSING, token
from dlk.runs.store import is_number

_MANY_VALUES = 12
_SHAPES_THE_SCORED = re.compile(
    r"^task\.datamodule\.config\."
    r"(label|label_separator|tag_column|split_column|split_by|order_by|folds)$"
)
_SHAPES_THE_LOSS = re.compile(
    r"(?:^|[._])(?:loss|losses|criterion|label_smoothing|(?:class|pos)_weights?)(?:[._]|$)"
)


def every(board: Leaderboard) -> list[str]:
    """All the notes that follow a group's table."""
    return [*_edges(board), *doubts(board)]


def doubts(board: Leaderboard) -> list[str]:
    """The reasons why the winner may be the wrong one."""
    notes = [*_incomparable(board), *_survivors(board), *_outdone(board)]
    if board.ranked and (
        note := different_losses(board, board.ranked, board.comparisons[0].monitor)
    ):
        notes.append(f"{note} Monitor a metric that they share, such as an accuracy or an error.")
    if stale := sum(bool(run.record.stale) for run, _ in board.runs):
        whose = " The winner is stale." if board.best and board.best.is_stale else ""
        notes.append(
            f"Stale: {counted(stale, 'run')} trained with code or data that has since changed."
            f"{whose} --restart-stale trains those anew."
        )
    return notes


def left_out(board: Leaderboard) -> list[str]:
    return [f"Left out: {fault.place}: {fault.message}" for fault in board.damaged]


def for_programs(boards: Sequence[Leaderboard]) -> Iterator[str]:
    """What must be said beside JSON, CSV or a table, each note with its stage and group."""
    for board in boards:
        for each in board.groups:
            stage = [f"stage {board.stage}"] if board.stage else []
            where = ", ".join([*stage, group_text(each.group)] if board.compared else stage)
            yield from (f"{where}: {note}" if where else note for note in doubts(each))
        yield from left_out(board)


def different_losses(board: Leaderboard, settings: Sequence[Setting], metric: str) -> str | None:
    """A note if `metric` is a loss that these settings define differently, judging by names."""
    if "loss" not in metric.lower():
        return None
    values = [setting.first.record.values for setting in settings]
    paths = _differing(board, settings, _SHAPES_THE_LOSS)
    if all(
        each.get("task.imodel._name") == "seq2seq" for each in values
    ):  # it smooths in training only
        paths = [path for path in paths if path != "task.imodel.config.label_smoothing"]
    if not paths:
        return None
    # The choice of a loss implies its parameters.
    names = [path for path in paths if path.endswith("._name")] or paths
    return (
        f"These settings differ in {', '.join(map(short_path, names))},"
        f" so {metric} is a different loss for each and cannot be compared."
    )


def _differing(board: Leaderboard, settings: Sequence[Setting], kind: re.Pattern[str]) -> list[str]:
    return [
        path
        for path in filter(kind.search, board.grouping.varying)
        if path not in board.grouping.pooled
        and len({token(s.first.record.values.get(path, MISSING)) for s in settings}) > 1
    ]


def _survivors(board: Leaderboard) -> Iterator[str]:
    best, noun = board.best, board.replicate_noun
    if best and best.missing:
        fates = Counter("without a score" if r.state == "done" else r.state for r in best.missing)
        listed = ", ".join(f"{count} {fate}" for fate, count in fates.items())
        note = f"The winner's mean leaves out some of its {noun}s: {listed}."
        if fates.keys() - UNFINISHED and board.ranked[1:]:
            note += " It may lead only because its worst were lost."
        whole = next((setting for setting in board.ranked if not setting.missing), None)
        if whole:
            score = f"{whole.comparison.monitor} {stat_text(whole.score)}"
            note += f" The best complete setting is {setting_text(board, whole)}, with {score}."
        yield note
    elif best and best.n < (most := max((setting.n for setting in board.ranked), default=0)):
        yield (
            f"The winner was scored on {counted(best.n, noun)}, and other settings on up to {most}."
            " Its mean may be the luckier for it."
        )


def _outdone(board: Leaderboard) -> Iterator[str]:
    """A winner can have the best mean only because it lacks a replicate that is hard for all."""
    if not board.ranked:
        return
    best, *others = board.ranked
    own = best.counted.keys()

    def mean(setting: Setting) -> float:
        losses = setting.losses(best.comparison.monitor, best.comparison.mode)
        return math.fsum(losses[replicate] / len(own) for replicate in own)

    fuller = [setting for setting in others if setting.counted.keys() > own]
    if (better := min([best, *fuller], key=mean)) is not best:
        yield (
            f"On the winner's own {counted(len(own), board.replicate_noun)},"
            f" {setting_text(board, better)} does better."
        )


def _incomparable(board: Leaderboard) -> Iterator[str]:
    goals = list(dict.fromkeys(f"{c.monitor} ({c.mode})" for c in board.comparisons))
    causes = ["used different data"] if use_different_data(board.settings) else []
    if keys := _differing(board, board.settings, _SHAPES_THE_SCORED):
        causes.append(f"differ in {', '.join(map(short_path, keys))}")
    if len(goals) > 1:
        causes.append(f"monitor {' or '.join(goals)}")
    if causes:
        note = f"These runs {' and '.join(causes)}, so their scores are not comparable."
        if len(board.comparisons) > 1:
            note += " Each kind is ranked apart; the winner is of the kind trained last."
        yield note


def use_different_data(settings: Sequence[Setting]) -> bool:
    """Whether the settings' data differs. Pooled data sets are compared replicate by replicate."""
    seen: dict[Any, Any] = {}
    return len({setting.comparison.data for setting in settings}) > 1 or any(
        seen.setdefault(replicate, data := run.record.hashes.get("data")) != data
        for setting in settings
        for replicate, run in setting.counted.items()
    )


def _edges(board: Leaderboard) -> Iterator[str]:
    if not board.ranked[1:]:
        return
    best = board.ranked[0]
    peers = [setting for setting in board.settings if setting.comparison == best.comparison]
    for column in board.tuned_columns:
        value = _magnitude(best.cells.get(column.label))
        # Below a smallest value of 0 there is little to try.
        if not (column.searched and value and (found := _range(board.plan.ranges, peers, column))):
            continue
        low, high, is_log, reach = found
        scale = math.log if is_log else float
        place = (
            (scale(value) - scale(low)) / (scale(high) - scale(low))
            if low <= value <= high
            else 0.5
        )
        if min(place, 1 - place) <= reach:
            yield (
                f"{column.label}={value_text(best.cells[column.label])} is at the edge of its range"
                f" ({value_text(low)} to {value_text(high)}):"
                f" try {'smaller' if place < 0.5 else 'larger'} values."
            )


def _range(
    ranges: Mapping[str, list[Any]], settings: Sequence[Setting], column: ValueColumn
) -> tuple[float, float, bool, float] | None:
    """A searched number's ends, whether they are on a log scale, and the share that is edge."""
    kind, *values = ranges.get(column.label, ["list"])
    if kind != "list":  # a sampler seldom draws the very end of its range
        return (values[0], values[1], kind == "loguniform", 0.05) if values[0] < values[1] else None
    values += [setting.cells.get(column.label) for setting in settings]
    tried = {number for value in values if (number := _magnitude(value)) is not None}
    is_sampled = any(setting.first.record.trial is not None for setting in settings)
    is_many = len(tried) > _MANY_VALUES
    # Of two values, either is an edge. A few draws say little of a range that was not recorded.
    if len(tried) < 3 or (is_sampled and not ranges and not is_many):
        return None
    low, high = min(tried), max(tried)
    return low, high, low > 0 and high > 20 * low, 0.05 if is_many else 0


def _magnitude(value: Any) -> float | None:
    """A number, or the one number of a list such as `hidden: [64]`."""
    number = value[0] if isinstance(value, list) and len(value) == 1 else value
    return number if is_number(number) else None
