"""The `command` manager, for a script that knows nothing of dlk."""
