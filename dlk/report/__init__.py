"""The leaderboard and the page, from run folders alone. Never imports torch or users' code."""
