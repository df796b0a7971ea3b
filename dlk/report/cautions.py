"""What to be wary of in one group's ranking."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from dlk.errors import Diagnostic
from dlk.report.columns import ValueColumn, magnitude, short_path, spans_decades
from dlk.report.leaderboard import Leaderboard
from dlk.report.ranking import Standing, loss_shapers
from dlk.report.verdict import why_no_winner, why_out
from dlk.report.wording import counted, group_text, setting_text, value_text

_MANY_VALUES = 12


def every(board: Leaderboard) -> list[str]:
    """All the notes that follow a group's table."""
    return [*_edges(board), *doubts(board)]


def doubts(board: Leaderboard) -> Iterator[str]:
    """What a group's winner rests on, where that is less than it seems."""
    if not (best := board.best):
        return
    noun, monitor = board.replicate_noun, best.comparison.monitor
    if best.is_stale:
        yield "The winner is stale: its code or data has changed. --restart-stale trains it anew."
    if best.missing:
        yield f"No setting is complete. The winner's mean leaves out {why_out(board, best)}."
    elif best.n < (most := max((setting.n for setting in board.ranked), default=0)):
        yield f"The winner has {counted(best.n, noun)}, and other settings up to {most}."
    partial = (each for each in board.ranked if each.standing in (Standing.OPEN, Standing.LOST))
    if (passed := min([best, *partial], key=lambda each: each.loss)) is not best:
        yield (
            f"{setting_text(board, passed)} has a better mean, but ranks below the winner,"
            f" with {why_out(board, passed)}."
        )
    if names := loss_shapers([setting.first.record for setting in board.ranked], monitor):
        yield (
            f"These settings differ in {', '.join(map(short_path, names))}."
            f" If that changes how {monitor} is computed, their scores cannot be compared."
        )


def left_out(faults: Iterable[Diagnostic]) -> list[str]:
    """A note for each folder or file that could not be read."""
    return [f"Left out: {fault.place}: {fault.message}" for fault in faults]


def for_programs(boards: Sequence[Leaderboard]) -> Iterator[str]:
    """What must be said beside JSON, CSV or a table, each note with its stage and group."""
    for board in boards:
        for each in board.groups:
            stage = [f"stage {board.stage}"] if board.stage else []
            where = ", ".join([*stage, group_text(each.group)] if board.compared else stage)
            notes = ["No winner: {}. {}".format(*why_no_winner(each))] if each.rivals[1:] else []
            yield from (f"{where}: {note}" if where else note for note in (*notes, *doubts(each)))
        yield from left_out(board.damaged)


def _edges(board: Leaderboard) -> Iterator[str]:
    """A note for each searched number of which the winner has nearly the lowest or highest."""
    for column in board.tuned_columns if board.ranked[1:] else ():
        cell = board.ranked[0].cells.get(column.label)
        # Below a smallest value of 0 there is little to try.
        if not (
            column.searched and (value := magnitude(cell)) and (found := _range(board, column))
        ):
            continue
        low, high, is_log, reach = found
        scale = math.log if is_log else float
        place = (scale(min(max(value, low), high)) - scale(low)) / (scale(high) - scale(low))
        if low <= value <= high and min(place, 1 - place) <= reach:
            yield (
                f"{board.short[column.label]}={value_text(cell)}"
                f" is at the edge of its range ({value_text(low)} to {value_text(high)}):"
                f" try {'smaller' if place < 0.5 else 'larger'} values."
            )


def _range(board: Leaderboard, column: ValueColumn) -> tuple[float, float, bool, float] | None:
    """A searched number's ends, whether they are on a log scale, and the share that is edge."""
    ranges, settings = board.plan.ranges, board.rivals[0]
    kind, *values = ranges.get(column.label, ["list"])
    if kind != "list":  # a sampler seldom draws the very end of its range
        return (values[0], values[1], kind == "loguniform", 0.05) if values[0] < values[1] else None
    values += [setting.cells.get(column.label) for setting in settings]
    tried = {number for value in values if (number := magnitude(value)) is not None}
    is_sampled = any(setting.first.record.trial is not None for setting in settings)
    is_many = len(tried) > _MANY_VALUES
    # Of two values, either is an edge. A few draws say little of a range that was not recorded.
    if len(tried) < 3 or (is_sampled and not ranges and not is_many):
        return None
    return min(tried), max(tried), spans_decades(tried), 0.05 if is_many else 0
