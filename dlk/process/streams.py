"""The command's own stdout and stderr."""

import errno
import io
import sys
from typing import Any


def outlive_readers() -> None:
    """Let a sweep go on when its output's reader has gone, as after `| head`."""
    for name in ("stdout", "stderr"):
        old = getattr(sys, name)
        file = io.BufferedWriter(_UnreadOutput(old.fileno(), "w", closefd=False))
        setattr(sys, name, io.TextIOWrapper(file, old.encoding, line_buffering=True))


class _UnreadOutput(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            return len(data)
