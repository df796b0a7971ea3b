"""A study for a script, from what its `--help` says."""

from __future__ import annotations

import ast
import contextlib
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from dlk.errors import ConfigError, Diagnostic, Place
from dlk.managers.command.habits import declarations
from dlk.managers.lines import plain_text

_PATIENCE_SECONDS = 120
_PARSERS = re.compile(r"\b(argparse|optparse|click|typer|hydra|tyro|fire|absl)\b|Parser\b|--help")
_OPTION = re.compile(
    r"^[ │|*]{1,8}(?:-\w\b(?:(?!  ).){0,200}?, )?--([\w.-]+)(.*(?:\n[ │]{9,}\S.*)*)", re.M
)
_DEFAULT = re.compile(r"[(\[]defaults?(?::|=| to| is)? ?(\[.*?\]|\(.*?\)|.*?)[)\];](?:\W|$)", re.I)
_OUTPUT = re.compile(r"(out|output|save|ckpt|checkpoint)([-_]?(dir|folder))|out|output")
_NO_TEXT_TO_HYDRA = re.compile(r"\?\?\?|true|false|null|[-+]?[\d.]+(e[-+]?\d+)?", re.I)
_CONFIGS = (".yaml", ".yml", ".toml", ".gin")
_UNKNOWN: Any = object()


class Flag(NamedTuple):
    name: str
    default: Any = _UNKNOWN


def study_for(script: Path, folder: Path) -> str:
    """The text of a study that is run from `folder`."""
    if not script.is_file():
        raise ConfigError(Diagnostic("there is no such script.", Place(str(script))))
    interpreter = {".py": ["python"], ".sh": ["bash"]}.get(script.suffix, [])
    style, flags = _flags(script, interpreter)
    path, home = script.resolve(), folder.resolve()
    inputs = _config_files(path, flags)
    if path.is_relative_to(home):
        path, *inputs = (Path(os.path.relpath(each, home)) for each in (path, *inputs))
    command = [*interpreter, str(path) if interpreter else os.path.join(".", path)]
    command += ["hydra.run.dir={output}"] * (style == "key=value")
    flags = [_with_placeholder(flag) for flag in flags]
    known = [flag for flag in flags if flag.default is not _UNKNOWN]
    rate = next((flag for flag in known if type(flag.default) is float and flag.default), None)
    axes = ["seed: [0, 1, 2]"] * any(flag.default == "{seed}" for flag in known)
    if rate:
        values = [float(f"{rate.default * factor:.3g}") for factor in (0.3, 1, 3)]
        axes.insert(0, f"{_key(f'manager.args.{rate.name}')}: {values}")
    return _STUDY.format(
        axes="".join(f"\n      // {axis}" for axis in axes or ["manager.args.NAME: [1, 2]"]),
        command=json.dumps(command),
        style=style,
        inputs=json.dumps([*map(str, inputs)]),
        args="".join(f"\n            {line}" for line in _lines(flags)),
    )


def _config_files(script: Path, flags: list[Flag]) -> list[Path]:
    """Hydra's, and those that a flag names: an edit to one makes another run."""
    files = [Path(flag.default) for flag in flags if isinstance(flag.default, str)]
    found = [f.resolve() for f in files if f.suffix in _CONFIGS and os.path.isfile(f)]
    if match := re.search(r"""config_path *= *['"](.*?)['"]""", script.read_text(errors="replace")):
        folder = (script.parent / match[1]).resolve()
        # The runs may come to lie in the script's own folder.
        is_apart = folder.is_dir() and not script.is_relative_to(folder)
        found += [folder] if is_apart else sorted(folder.glob("*.yaml"))
    return found


def _flags(script: Path, interpreter: list[str]) -> tuple[str, list[Flag]]:
    text = script.read_text(errors="replace")
    tree = ast.Module([], [])
    with contextlib.suppress(SyntaxError, ValueError):
        tree = ast.parse(text) if script.suffix == ".py" else tree
    # Such a script has no --help, and might take the flag for a reason to train.
    if tree.body and "configurator" in text and not _PARSERS.search(text):
        return "--key=value", _globals(tree)
    shown = _help(script, interpreter)
    if config := re.search(r"^== Config ==\n.*?\n\n(.*?)\n\nPowered by Hydra", shown, re.M | re.S):
        import yaml

        return "key=value", _flattened(yaml.safe_load(config[1]) or {}, "")
    written = _written_defaults(tree)
    options = {
        name: rest for name, rest in _OPTION.findall(shown) if name not in ("help", "version")
    }
    if not options and "usage" not in shown.lower():
        return "--key=value", _globals(tree)
    return "--key value", [Flag(n, written.get(n, _default(n, o))) for n, o in options.items()]


def _help(script: Path, interpreter: list[str]) -> str:
    try:
        done = subprocess.run(
            [*interpreter, script.absolute(), "--help"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            env=os.environ | {"COLUMNS": "200"},
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ConfigError(Diagnostic(f"gave no --help: {error}.", Place(str(script)))) from None
    last = (done.stderr.strip().splitlines() or [""])[-1]
    # A script that reads its own arguments may well refuse this one.
    if done.returncode and re.match("(ModuleNotFound|Import|Syntax)Error", last):
        raise ConfigError(Diagnostic(f"gave no --help: {last}", Place(str(script))))
    return "\n".join(map(plain_text, f"{done.stdout}\n{done.stderr}".splitlines()))


def _default(name: str, description: str) -> Any:
    if not (match := _DEFAULT.search(" ".join(description.replace("│", " ").split()))):
        return _UNKNOWN
    if f"--no-{name}" in description and match[1] in (name, f"no-{name}"):  # Click's for a pair
        return match[1] == name
    try:
        return _as_json(ast.literal_eval(match[1]))
    except (SyntaxError, ValueError):
        return _UNKNOWN if " " in match[1] else match[1]


def _written_defaults(tree: ast.AST) -> dict[str, Any]:
    """argparse shows no defaults unless it is told to."""
    found: dict[str, Any] = {}
    for names, written in declarations(tree):
        keywords = {key: _literal(value) for key, value in written.items()}
        default = keywords.get("default", _UNKNOWN)
        if keywords.get("action") in ("store_true", "store_false"):
            default = False
        elif keywords.get("action") in ("append", "extend", "count") or default == []:
            default = None  # to pass that again would add to it, or be refused
        if default is not _UNKNOWN:
            found |= dict.fromkeys((name[2:].partition("/")[0].strip() for name in names), default)
    return found


def _globals(tree: ast.Module) -> list[Flag]:
    """The plain values that a script sets before it first calls anything."""
    found: dict[str, Any] = {}
    for node in tree.body:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and found:
            break
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            value = _literal(node.value)
            is_plain = isinstance(value, int | float | str)
            is_computed = isinstance(node.value, ast.BinOp | ast.IfExp)
            if (is_plain or is_computed) and not target.id.startswith("_"):
                found[target.id] = value
    return [Flag(*item) for item in found.items()]


def _flattened(config: dict[str, Any], prefix: str) -> list[Flag]:
    flags = []
    for key, value in config.items():
        if isinstance(value, dict):
            flags += _flattened(value, f"{prefix}{key}.")
        elif not str(key).startswith("_") and "${" not in str(value):
            is_unsafe = isinstance(value, str) and _NO_TEXT_TO_HYDRA.fullmatch(value)
            flags.append(Flag(f"{prefix}{key}", _UNKNOWN if is_unsafe else _as_json(value)))
    return flags


def _literal(node: ast.AST) -> Any:
    try:
        return _as_json(ast.literal_eval(node))
    except ValueError:
        return _UNKNOWN


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return _UNKNOWN


def _with_placeholder(flag: Flag) -> Flag:
    if flag.name.rpartition(".")[2].replace("-", "_") in ("seed", "random_seed", "random_state"):
        return Flag(flag.name, "{seed}")
    is_path = flag.default is _UNKNOWN or isinstance(flag.default, str | None)
    is_file = isinstance(flag.default, str) and Path(flag.default).suffix
    is_folder = is_path and not is_file and _OUTPUT.fullmatch(flag.name)
    return Flag(flag.name, "{output}") if is_folder else flag


def _lines(flags: list[Flag]) -> list[str]:
    """A dotted flag is nested, as a search's path is. One without a default is a comment."""
    groups: dict[str, list[Flag]] = {}
    lines = []
    for name, default in flags:
        head, _, rest = name.partition(".")
        if rest:
            groups.setdefault(head, []).append(Flag(rest, default))
        elif default is _UNKNOWN or default is None:
            lines.append(f"// {_key(name)}:")
        else:
            lines.append(f"{_key(name)}: {json.dumps(default)}")
    for head, inner in groups.items():
        within = _lines(inner)
        mark = "// " * all(line.lstrip().startswith("//") for line in within)
        lines += [f"{mark}{_key(head)}: {{", *(f"  {line}" for line in within), f"{mark}}}"]
    return lines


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
    config: {{save_dir: "runs/study", monitor: "val_loss", mode: "min"}}
    task: {{
      manager: {{
        _name: "command"
        config: {{
          command: {command}
          style: "{style}"
          args: {{{args}
          }}
          // How it prints the monitor. A JSON line or {{output}}/metrics.json needs no pattern.
          metrics: {{val_loss: "(?i)val[a-z]*[ _/]loss[ ':=]+([0-9.]+)"}}
          // Files and folders that it reads, whose content is then part of each run.
          inputs: {inputs}
        }}
      }}
    }}
  }}
}}
"""
