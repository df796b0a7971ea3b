"""The leaderboard and the page, from run folders alone. Never imports torch or users' code."""

from dlk.report.export import results

__all__ = ["results"]
