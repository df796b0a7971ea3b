"""A study for a script, from what its parser says of its options."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from dlk.config.node import REQUIRED
from dlk.config.paths import SEED_NAMES
from dlk.errors import ConfigError, Diagnostic, Place
from dlk.managers.command.patterns import LineReader
from dlk.managers.command.question import Question, ScriptOption, probe
from dlk.managers.command.script import Script

_PATIENCE_SECONDS = 120
_PATTERN = r"(?i)(?<!best )\be?val[a-z]*[ _/]loss[ ':=]+([0-9.,]+)"
_PLACE = r"_?(dir|directory|folder|root|path|file|prefix|to|f)"
_WRITTEN = re.compile(
    rf"out|output|save|(\w+_)?(out|outputs?|save|logs?|logging|results?|work|exp|runs?)(_\w+)?{_PLACE}"
    r"|default_root_dir"
)
_SAVED = re.compile(rf"(\w+_)?(models?|ckpt|checkpoints?)({_PLACE})?")
"""A name that may as well be that of something to load."""
_READ = {"load", "resume", "pretrained", "init", "from", "input", "data", "cache", "config"}
_WEIGHTS = (".pt", ".pth", ".ckpt", ".pkl", ".bin", ".h5", ".keras", ".safetensors", ".npz")


def study_for(script: Path, words: Sequence[str], folder: Path) -> str:
    """The text of a study that is run from `folder`. `words` follow the script in its command."""
    if not script.is_file():
        raise ConfigError(Diagnostic("there is no such script.", Place(str(script))))
    python = next(filter(shutil.which, ("python", "python3")), sys.executable)
    interpreter = {".py": [python], ".sh": ["bash"]}.get(script.suffix, [])
    start, path = [*interpreter, str(script.absolute())], script.resolve()
    question, last_words = _described(script, [*start, *words])
    if commands := question.answers and question.answers[-1].get("commands"):
        words = [*words, next((each for each in ("fit", "train") if each in commands), commands[0])]
        question, last_words = _described(script, [*start, *words])
    if path.is_relative_to(folder.resolve()):
        path = path.relative_to(folder.resolve())
    command = [*interpreter, str(path) if interpreter else os.path.join(".", path), *words]
    style = question.answers[-1].get("style") if question.answers else None
    command += ["hydra.run.dir={output}"] * (style == "key=value")
    given = {word.partition("=")[0] for word in words}
    settled = {each.dest for each in question.options if each.flag in given}
    options = [o for o in question.options if o.dest not in settled and o.words[-1] != "help"]
    seed, args = _arguments(options)
    axes = [*_example_axis(options), *["seed: [0, 1, 2]"] * ("{seed}" in args.values())]
    settled = {each.dest for each in options if each.key in args}
    others = ", ".join(_one_key_each(each for each in options if each.dest not in settled))
    listed = textwrap.wrap(f"It also takes: {others}.", 84, break_on_hyphens=False)
    if not options:
        listed = ["It has no parser that dlk could ask. Write its flags here, as in lr: 0.1."]
        listed += [f"Started with --help, it ended in {last_words}"] * bool(last_words)
    return _STUDY.format(
        axes="".join(f"\n      // {axis}" for axis in axes or ["manager.args.NAME: [1, 2]"]),
        seed=f"\n      seed: {seed}" * bool(seed),
        command=json.dumps(command),
        style=f'\n          style: "{style}"' * bool(style),
        args="".join(
            f"\n            {line}"
            for line in (*_lines(args), *(f"// {x}" for x in listed if others or not options))
        ),
        pattern=json.dumps(_PATTERN),
    )


def _described(script: Path, command: list[str]) -> tuple[Question, str]:
    """The answers, and its error if it crashed. --help ends a script whose parser is unknown."""
    started = Script([*command, "--help"])
    question, _, said = probe("describe", [started], LineReader({}, ""), _PATIENCE_SECONDS)
    last = (said.strip().splitlines() or [""])[-1]
    if not question.answers and re.match("(ModuleNotFound|Import|Syntax)Error", last):
        raise ConfigError(Diagnostic(f"does not start: {last}", Place(str(script))))
    return question, last if "Traceback" in said else ""


def _one_key_each(options: Iterable[ScriptOption]) -> list[str]:
    """Of the flags that set one value, the first, and a long one before a short one."""
    keys: dict[str, str] = {}
    for option in options:
        if keys.get(option.dest, "-").startswith("-"):
            keys[option.dest] = option.key
    return list(keys.values())


def _arguments(options: Sequence[ScriptOption]) -> tuple[int, dict[str, str]]:
    """The script's own seed, and the flags that a study has to set. No default is copied."""
    seeds = [each for each in options if "_".join(each.words) in SEED_NAMES]
    seed = seeds[0].default if seeds else 0
    by_dest = {each.dest: (each.key, "{seed}") for each in seeds if each.default == seed}
    for option in options:
        if output := _output_for(option):
            by_dest.setdefault(option.dest, (option.key, output))
    required = [each for each in options if each.is_required and each.dest not in by_dest]
    args = dict(by_dest.values()) | dict.fromkeys(_one_key_each(required), REQUIRED)
    return seed if type(seed) is int and 0 <= seed < 2**32 else 0, args


def _output_for(option: ScriptOption) -> str | None:
    """Where in {output} to point a flag, if its name says that the script saves there."""
    name, default = "_".join(option.words), option.default
    if option.takes != "one" or _READ & {*option.words} or not isinstance(default, str | None):
        return None
    is_folder = name.endswith(("dir", "directory", "folder", "root"))
    if not default or default == "???":  # to set it may be what makes the script save at all
        is_needed = option.is_required or name in ("output_dir", "default_root_dir")
        if not (is_needed and _WRITTEN.fullmatch(name)):
            return None
        return "{output}" if is_folder else f"{{output}}/{name}"
    is_new = not os.path.exists(default) and (is_folder or default.endswith(_WEIGHTS))
    if "${" in default or not (_WRITTEN.fullmatch(name) or (_SAVED.fullmatch(name) and is_new)):
        return None
    is_folder = is_folder or os.path.isdir(default) or default.endswith("/")
    return "{output}" if is_folder else f"{{output}}/{Path(default).name}"


def _example_axis(options: Sequence[ScriptOption]) -> list[str]:
    floats = [each for each in options if type(each.default) is float and each.default]
    if not floats:
        return []
    rate = next((each for each in floats if each.words[-1] in ("lr", "rate")), floats[0])
    values = [float(f"{rate.default * factor:.3g}") for factor in (0.3, 3)]
    return [f"{_key(f'manager.args.{rate.key}')}: {values}"]


def _lines(args: dict[str, str]) -> list[str]:
    """A dotted flag is nested, as a search's path is."""
    nested: dict[str, Any] = {}
    for key, value in args.items():
        *outer, last = key.split(".")
        inner = nested
        for step in outer:
            inner = inner.setdefault(step, {})
        inner[last] = value
    return [f"{_key(key)}: {json.dumps(value)}" for key, value in nested.items()]


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w.-]+", name) else json.dumps(name)


_STUDY = """\
// Try it:    dlk-train study.hjson --debug
// Train it:  dlk-train study.hjson
// Read it:   dlk results runs/study
{{
  root: {{
    _name: "study"
    _search: {{{axes}
    }}
    config: {{
      save_dir: "runs/study"
      monitor: "val_loss"
      mode: "min"{seed}
    }}
    task: {{
      manager: {{
        _name: "command"
        config: {{
          command: {command}{style}
          args: {{{args}
          }}
          // How it prints the monitor. A JSON line or {{output}}/metrics.json needs no pattern.
          metrics: {{val_loss: {pattern}}}
          // Or where it writes it, for TensorBoard, as CSV or JSON Lines, or in trainer_state.json:
          // metrics_from: "{{output}}"
          // If it saves under a fixed name, each run needs a folder of its own:
          // cwd: "{{output}}"
          // "best" suits validations. For noisy reports, such as an agent's returns: {{last: 20}}
          score: "best"
        }}
      }}
    }}
  }}
}}
"""
