"""Follows docs/tutorial.md in the working directory, and fails where the output is not as shown."""

import re
import subprocess
from collections.abc import Callable
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
METRIC = re.compile(r"\d+\.\d{4,}")
SECONDS = re.compile(r"  +\d+\.\d$", re.MULTILINE)
"""The last column of a leaderboard, which no two machines share."""
TOLERANCE = 0.00025
"""Another CPU rounds differently, which can move the last digit that a table shows."""


def in_shell(command: str) -> tuple[int, str]:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, shell=True, encoding="utf-8", **pipes)
    return done.returncode, done.stdout


def agrees(shown: str, printed: str) -> bool:
    """Every character counts, but `...` stands for any lines, and a metric may be rounded."""
    shown, printed = (SECONDS.sub("", text) for text in (shown, printed))
    pieces = (
        re.escape(piece).replace(r"\.\.\." + "\\\n", "(?:.*\n)*") for piece in METRIC.split(shown)
    )
    match = re.fullmatch(f"({METRIC.pattern})".join(pieces), printed)
    pairs = zip(METRIC.findall(shown), match.groups() if match else (), strict=False)
    return bool(match) and all(abs(float(a) - float(b)) < TOLERANCE for a, b in pairs)


def apply(diff: str) -> None:
    """Edit the file that a diff's first line names."""
    first, *lines = diff.splitlines(keepends=True)
    file = Path(first.split()[1])
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    text = file.read_text("utf-8")
    assert old in text, f"{file} lacks:\n{old}"
    file.write_text(text.replace(old, new), "utf-8")


def follow(run: Callable[[str], tuple[int, str]] = in_shell) -> int:
    """Returns how many commands it ran."""
    count = 0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        if language == "diff":
            apply(block)
            continue
        if language != "console":
            Path(block.split()[1]).write_text(block, "utf-8")
            continue
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, _, shown = step.partition("\n")
            code, printed = run(command)
            assert agrees(shown, printed), f"$ {command}\n{printed}\nThe tutorial shows:\n{shown}"
            is_refused = "Did you mean" in shown or "are stale" in shown
            assert code == (2 if is_refused else 0), f"{command} exited with {code}"
            count += 1
    return count


if __name__ == "__main__":
    print(f"The tutorial's {follow()} commands print what it shows.")
