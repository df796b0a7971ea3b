"""Another program's output as lines of plain text."""

import codecs
import io
import re

_LONGEST_LINE = 1_000_000
_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain_text(line: str) -> str:
    """The line without colours, and whatever else would steer a terminal."""
    return _CONTROL.sub("", line)


class LineSplitter:
    """Turns bytes into lines as they come. A carriage return ends one too."""

    def __init__(self) -> None:
        utf8 = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
        self._rest = ""

    def split(self, chunk: bytes) -> list[str]:
        """The lines that this chunk completes. An empty chunk is the end."""
        *lines, self._rest = (self._rest + self._decoder.decode(chunk, not chunk)).split("\n")
        if self._rest and (not chunk or len(self._rest) > _LONGEST_LINE):
            lines, self._rest = [*lines, self._rest], ""
        return [plain_text(line) for line in lines]
