"""Another program's output as lines of plain text."""

import codecs
import io
import re

_LONGEST_LINE = 1_000_000
_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufeff]")
"""Colours, whatever else would steer a terminal, and a byte-order mark."""


class LineSplitter:
    """Turns bytes into lines as they come. A carriage return ends one too, and stays on it."""

    def __init__(self) -> None:
        utf8 = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._decoder = io.IncrementalNewlineDecoder(utf8, translate=False)
        self._rest = ""

    def split(self, chunk: bytes) -> list[str]:
        """The lines that this chunk completes. An empty chunk is the end."""
        text = self._rest + self._decoder.decode(chunk, not chunk)
        *lines, self._rest = re.sub("\r+\n", "\n", text).replace("\r", "\r\n").split("\n")
        if self._rest and (not chunk or len(self._rest) > _LONGEST_LINE):
            lines, self._rest = [*lines, self._rest], ""
        return [_CONTROL.sub("", line) for line in lines]
