"""The leaderboard and the page, from run folders alone. Never imports torch or users' code."""

from dlk.report.export import history, results

__all__ = ["history", "results"]
