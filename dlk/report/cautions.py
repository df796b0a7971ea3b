"""What to be wary of in one group's ranking."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from dlk.errors import Diagnostic
from dlk.report.columns import magnitude, short_path, spans_decades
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
    for column in (each for each in board.tuned_columns if each.searched and board.ranked[1:]):
        cell = board.ranked[0].cells.get(column.label)
        kind, *values = board.plan.ranges.get(column.label, ["list"])
        if kind == "list":
            values += [setting.cells.get(column.label) for setting in board.rivals[0]]
        tried = {number for each in values if (number := magnitude(each)) is not None}
        # Of two values, either is an edge. Below a smallest value of 0 there is little to try.
        if len(tried) < (3 if kind == "list" else 2) or not (value := magnitude(cell)):
            continue
        low, high = min(tried), max(tried)
        is_drawn = board.ranked[0].first.record.trial is not None
        if not low <= value <= high or (is_drawn and not board.plan.ranges):
            continue
        is_log = spans_decades(tried) if kind == "list" else kind == "loguniform"
        scale = math.log if is_log else float
        place = (scale(value) - scale(low)) / (scale(high) - scale(low))
        # A sampler seldom draws the very end of its range.
        if min(place, 1 - place) <= (0.05 if kind != "list" or len(tried) > _MANY_VALUES else 0):
            yield (
                f"{board.short[column.label]}={value_text(cell)}"
                f" is at the edge of its range ({value_text(low)} to {value_text(high)}):"
                f" try {'smaller' if place < 0.5 else 'larger'} values."
            )
