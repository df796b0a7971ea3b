"""The command's side: load a project, check it, and describe its runs. It writes nothing."""
