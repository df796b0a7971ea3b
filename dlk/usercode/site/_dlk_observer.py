"""Sees which files, folders, variables and packages a process uses, through Python's audit events.

It runs in dlk's workers and in every Python that they start, so it needs only what is built in.
What a run reads goes to its own journal, for `read_recorder.py`. What it writes outside its folder
goes to the study's ledger, for `ledger.py`. Both have a line for each event.
"""

from __future__ import annotations

import _thread
import os
import stat
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from types import FrameType
    from typing import Any

    PatternKey = tuple[tuple[str, ...], int, str]

VARIABLE = "_DLK_WATCH"
"""It holds the arguments of a `Watch`, for the processes that a run starts."""

_SITE = os.path.dirname(os.path.abspath(__file__))
_DLK = os.path.dirname(os.path.dirname(_SITE)) + os.sep
_STDLIB = (os.path.dirname(os.__file__) + os.sep, "<frozen")
_SYSTEM = "/proc /sys /dev /etc /usr /lib /lib64 /bin /sbin /run/user /run/secrets /System /Library"
_CACHE_FOLDERS = (
    "DLK_CACHE XDG_CACHE_HOME HF_HOME/hub HF_HOME/datasets HF_HOME/modules HF_HUB_CACHE "
    "HF_DATASETS_CACHE TRANSFORMERS_CACHE TORCH_HOME/hub TORCHINDUCTOR_CACHE_DIR "
    "TRITON_CACHE_DIR NUMBA_CACHE_DIR MPLCONFIGDIR"
)
"""Each begins with the name of an environment variable."""
CLUTTER = {"__pycache__", ".git", ".cache", ".DS_Store", ".ipynb_checkpoints"}
_BOOKKEEPERS = (
    *("linecache.", "logging.", "tempfile.", "filelock.", "git.", "coverage.", "numba.", "triton."),
    *("wandb.", "mlflow.", "tensorboard.", "tensorboardX.", "torch.utils.tensorboard."),
    *("torch._inductor.", "torch._dynamo.", "torch._functorch.", "matplotlib.font_manager."),
    *("pytorch_lightning.loggers.", "lightning_fabric.loggers.", "lightning.pytorch.loggers."),
    "lightning.fabric.loggers.",
)
"""Modules whose files have no say in a result."""
_CACHES = (
    *("datasets.", "huggingface_hub.", "torch.hub.", "torchvision.datasets.", "sklearn.datasets."),
    *("joblib.memory.", "diskcache.", "pooch.", "torch_geometric.data.", "tensorflow_datasets."),
)
"""Modules whose files are downloads or caches, which any run may read."""
_DOWNLOADERS = ("download", "urlretrieve", "prepare_data", "_extract_member", "_unpack_zipfile")
"""The same for a function with one of these in its name."""
_READERS_OF_VARIABLES = ("omegaconf", "click", "typer", "jsonargparse")
"""Libraries that read the variables that the user's code or config names."""
_GLOBBING = {
    *(("glob", function) for function in ("_iterdir", "select_wildcard", "select_recursive_step")),
    *(("pathlib", function) for function in ("_select_from", "_iterate_directories")),
}
"""Functions that list folders for a glob, which has an event of its own, with its pattern."""
_MANY_FILES, _MANY_FOLDERS, _DEEPEST = 64, 8, 6
_SMALL_FILE = 2**18
_WRITING = os.O_WRONLY | os.O_RDWR

watches: list[Watch] = []
_state = _thread._local()
_installed: set[str] = set()


def signature(status: os.stat_result) -> str:
    """Text that changes whenever the file does. No tool can set its last part back."""
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def append(file: str, rows: Iterable[Iterable[object]]) -> None:
    """Add lines in one write, so that those of several processes do not mix."""
    lines = (b"\t".join(str(each).encode("unicode_escape") for each in row) for row in rows)
    try:
        with open(file, "ab", buffering=0) as opened:
            opened.write(b"".join(line + b"\n" for line in lines))
    except OSError:  # this process has outlived its run, or the disk is full
        return


def escaped(name: str) -> str:
    """A path as a pattern for `glob`. A star or a question mark matches itself anyway."""
    return name.replace("[", "[[]")


class Patterns:
    """Turns many files of one kind into a pattern, such as `images/*/*.jpg`."""

    def __init__(self) -> None:
        self._members: dict[PatternKey, tuple[set[str], set[str]]] = {}
        self._made: set[PatternKey] = set()

    def covers(self, name: str) -> bool:
        return bool(self._made) and any(key in self._made for key, _ in self._keys(name))

    def add(self, name: str) -> str | None:
        """Count a file, and return the pattern that it completes, if any."""
        for key, child in self._keys(name):
            names, children = self._members.setdefault(key, (set(), set()))
            names.add(name)
            children.add(child)
            if len(names) >= _MANY_FILES and len(children) >= _MANY_FOLDERS:
                self._made.add(key)
                return escaped(os.sep.join([*key[0], *"*" * key[1]]) + key[2])
        return None

    @staticmethod
    def _keys(name: str) -> Iterator[tuple[PatternKey, str]]:
        parts, suffix = tuple(name.split(os.sep)), os.path.splitext(name)[1]
        suffix = "" if suffix[1:].isdigit() else suffix
        for depth in range(1, min(len(parts), _DEEPEST) + 1):
            yield (parts[:-depth], depth, suffix), parts[-depth]


class Scope:
    """Which paths can matter to a project, and the names by which they are recorded."""

    def __init__(self, *roots: str) -> None:
        """`roots` are the project's folders, beginning with the command's working directory."""
        self.home, self._roots = roots[0], tuple(os.path.join(each, "") for each in roots)
        folders = [*_SYSTEM.split(), sys.prefix, sys.base_prefix, _STDLIB[0], _DLK]
        # Not by `expandvars`, whose import of `re` would cost a script more than all the rest.
        for variable, _, below in (each.partition("/") for each in _CACHE_FOLDERS.split()):
            if home := os.environ.get(variable):
                folders.append(os.path.join(home, below))
        foreign = [os.path.join(os.path.abspath(each), "") for each in folders]
        foreign += [os.path.expanduser(f"~{os.sep}{each}") for each in (".", f"Library{os.sep}")]
        self._foreign = tuple(f for f in foreign if not any(r.startswith(f) for r in self._roots))

    def name(self, given: str) -> str | None:
        """A path's name, which survives a move of the project; None if the path cannot matter."""
        path = os.path.abspath(given)
        is_socket_folder = f"{os.sep}pymp-" in path  # each loader worker makes one
        if is_installed(path) or is_socket_folder or (path + os.sep).startswith(self._foreign):
            return None
        if path.startswith(self._roots[0]):
            path = path[len(self._roots[0]) :]
        elif not os.path.isabs(given) or (path + os.sep).startswith(self._roots):
            path = os.path.relpath(path, self.home)
        return path if CLUTTER.isdisjoint(path.split(os.sep)) else None

    def path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.home, name))

    def holds_project(self, path: str) -> bool:
        return any(root.startswith(os.path.join(path, "")) for root in self._roots)


class Watch:
    """Notes one run's events, for as long as it is in `watches`."""

    def __init__(self, journal: str, ledger: str, run: str, *roots: str) -> None:
        """Without a `journal`, its lines stay in `rows`. Without a `ledger`, writes are dropped."""
        self.rows: list[list[str]] = []
        self.journal, self.ledger, self.run, self.scope = journal, ledger, run, Scope(*roots)
        self.folder = os.path.dirname(journal) + os.sep if journal else "\0"
        self._thread = _thread.get_ident()
        self._seen: set[tuple[str, ...]] = set()
        self._removed: set[str] = set()
        self._patterns = Patterns()
        self.on_output: Callable[[], None] = lambda: None
        """Called before the run writes in its `output/`, from which it may later resume."""

    def is_waiting(self) -> bool:
        """Whether another run of its fused group is at work, each of which has a thread."""
        return _thread.get_ident() != self._thread and getattr(_state, "is_one_runs", False)

    def note(self, kind: str, name: str, *details: str) -> None:
        row = [kind, str(_state.time), name, *details]
        append(self.journal, [row]) if self.journal else self.rows.append(row)

    def note_once(self, *event: str) -> bool:
        if is_new := event not in self._seen:
            self._seen.add(event)
            self.note(*event)
        return is_new

    def read(self, name: str, may_be_absent: bool) -> None:
        if self._patterns.covers(name) or (caller := _caller(self, name)) == "bookkeeper":
            return
        try:
            status = os.stat(path := self.scope.path(name))
        except OSError:  # such as a config file that is optional
            if may_be_absent:
                self.note_once("read", name, "", "", caller)
            return
        # What one fused run reads may reach the others in memory, so it counts for all.
        mark, caller = signature(status), "another" if self.is_waiting() else caller
        if not stat.S_ISREG(status.st_mode) or (name, mark, caller) in self._seen:
            return
        self._seen.add((name, mark, caller))
        digest = ""
        # Hashed now, as the user may edit it for the next study before the run has ended.
        if status.st_size <= _SMALL_FILE and not name.endswith(".py"):
            import hashlib

            with open(path, "rb") as file:
                digest = hashlib.sha256(file.read()).hexdigest()
        self.note("read", name, mark, digest, caller)
        if pattern := self._patterns.add(name):
            self.note_once("list", pattern)

    def listed(self, name: str, is_pattern: bool) -> None:
        entries = name if is_pattern else os.path.normpath(os.path.join(name, "*"))
        if self._patterns.covers(entries) or _caller(self, name, is_listing=True) == "bookkeeper":
            return
        is_new = self.note_once("list", entries if is_pattern else escaped(entries))
        if is_new and (pattern := self._patterns.add(entries)):
            self.note_once("list", pattern)

    def removed(self, name: str) -> None:
        if os.path.lexists(self.scope.path(name)):
            self._removed.add(name)

    def wrote(self, name: str, kind: str = "file", flags: str = "") -> None:
        """Enter a `file` in the ledger; or a `folder`, for all that changes at or below a path."""
        path = self.scope.path(name)
        if not self.ledger or self.scope.holds_project(path) or self.is_waiting():
            return
        parts = name.split(os.sep)
        is_removed = any(os.sep.join(parts[: n + 1]) in self._removed for n in range(len(parts)))
        flags += "" if is_removed or os.path.lexists(path) else "new"
        flags += "" if _caller(self, name) == "user" else "data"
        os.makedirs(os.path.dirname(self.ledger), exist_ok=True)
        # After a read of the same event, as in the mode "r+".
        append(self.ledger, [(kind, _state.time + 1, self.run, name, flags, "")])

    def appended(self, name: str) -> None:
        if (name,) not in self._seen and not self.is_waiting():  # a log may be opened for each line
            self._seen.add((name,))
            self.wrote(name)


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


def _frames() -> Iterator[tuple[FrameType, str, str]]:
    """The callers, innermost first, each with its module's name and its owner."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        owner = "dlk" if file.startswith(_DLK) else "library" if is_installed(file) else "user"
        if not file.startswith(_SITE):
            yield frame, module, "python" if owner == "user" and file.startswith(_STDLIB) else owner
        frame = frame.f_back


def _caller(watch: Watch, name: str, is_listing: bool = False) -> str:
    """On whose behalf a file is used: the "user", a library's "cache", or a "bookkeeper"."""
    found, is_direct, has_owner = "user", True, False
    is_in_study = watch.scope.path(name).startswith(os.path.dirname(watch.ledger or "\0/") + os.sep)
    for frame, module, owner in _frames():
        function = frame.f_code.co_name
        if f"{module}.".startswith(_CACHES) or any(w in function.lower() for w in _DOWNLOADERS):
            found = "cache"
        if has_owner or (has_owner := owner == "user"):
            continue
        is_search = "importlib" in module or (module, function) in _GLOBBING
        if f"{module}.".startswith(_BOOKKEEPERS) or (is_listing and is_search):
            return "bookkeeper"
        if owner == "dlk" and (is_direct or is_in_study):
            return "bookkeeper"
        is_direct, has_owner = is_direct and owner == "python", owner == "dlk"
    return found


def _named(given: Any) -> Iterator[tuple[Watch, str]]:
    """Each watch, with its name for a path that lies outside the run's own folder."""
    if not isinstance(given, int):
        given = os.fsdecode("." if given is None else given)
        if not (os.path.abspath(given) + os.sep).startswith(tuple(w.folder for w in watches)):
            yield from ((w, name) for w in watches if (name := w.scope.name(given)))


def _on_open(path: Any, mode: str | None, flags: int) -> None:
    if isinstance(path, str) and path.endswith(".pyc"):  # each import opens one
        return
    is_read = not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
    for watch, name in _named(path):
        if is_read:
            watch.read(name, may_be_absent=mode is not None)
        if flags & os.O_APPEND:
            watch.appended(name)
        elif flags & _WRITING:  # a memory map is opened for both, and may never be changed
            watch.wrote(name, "folder" if is_read else "file")
    for watch in watches if flags & _WRITING and not isinstance(path, int) else ():
        if os.path.abspath(os.fsdecode(path)).startswith(f"{watch.folder}output"):
            watch.on_output()


def _on_database(path: Any) -> None:
    for watch, name in _named(path):
        watch.read(name, may_be_absent=False)
        watch.wrote(name, "folder", "data")


def _on_glob(pattern: Any, _: bool, folder: Any = None, *more: Any) -> None:
    _on_list(os.path.join(escaped(str(folder or "")), pattern), is_pattern=True)


def _on_list(path: Any, is_pattern: bool = False) -> None:
    for watch, name in _named(path):
        watch.listed(name, is_pattern)


def _on_path_glob(folder: Any, pattern: Any, between: str = "") -> None:
    _on_list(os.path.join(escaped(str(folder)), between, pattern), is_pattern=True)


def _on_mkdir(path: Any, *_: Any) -> None:
    for watch, name in () if os.path.lexists(path) else _named(path):
        watch.wrote(name, "folder")


def _on_rename(source: Any, target: Any, *_: Any) -> None:
    for watch, name in _named(target):
        watch.wrote(name, "moved" if os.path.isdir(source) else "file")


def _on_remove(path: Any, *_: Any) -> None:
    for watch, name in _named(path):
        watch.removed(name)


def _on_program(words: Any, folder: Any = None) -> None:
    """A program's writes cannot be seen, so what appears at the paths that it is given is its."""
    line = os.fsdecode(words) if isinstance(words, (str, bytes)) else " ".join(map(str, words))
    if credentials := sys.modules.get("dlk.credentials"):  # a key may look like a path
        line = credentials.redact(line)
    program, *words = line.translate(dict.fromkeys(map(ord, "<>=;|&\"'"), " ")).split() or [""]
    if "python" in os.path.basename(program):  # which has a watch of its own
        return
    # In a script's own Python, any value that it was handed may be a key.
    handed = {*os.environ.copy().values(), *(p for each in sys.argv for p in each.split("="))}
    for word in (word for word in (*words, ".") if ":" not in word):
        path = os.path.join(folder or ".", word)
        looks_like_path = "." in os.path.basename(path) or path.count(os.sep) > 1
        is_path = os.path.exists(path) or (looks_like_path and word not in handed)
        for watch, name in _named(path) if is_path else ():
            if _caller(watch, name) != "bookkeeper":
                watch.wrote(name, "folder", "data" + "given" * os.path.isfile(path))


def _on_module(file: str | None) -> None:
    file = file and os.fsdecode(file)
    if file and is_installed(file):
        site, marker, inside = file.rpartition(f"-packages{os.sep}")
        for watch in watches:
            watch.note_once("package", site + marker + inside.split(os.sep)[0].partition(".")[0])
        _see_torch_save()
    elif file and file.endswith((".py", ".so", ".pyd", ".dylib", ".dll")):
        _on_open(file, None, os.O_RDONLY)


def _see_torch_save() -> None:
    """`torch.save` writes from C++, of which there is no event."""
    module = sys.modules.get("torch.serialization")
    if "torch" not in _installed and (writer := getattr(module, "_open_zipfile_writer", None)):

        def observed(target: Any) -> Any:
            if isinstance(target, (str, os.PathLike)):
                _hook("open", (target, "w", os.O_WRONLY))
            return writer(target)

        vars(module)["_open_zipfile_writer"] = observed
        _installed.add("torch")


def _on_variable(name: str) -> None:
    for frame, module, owner in _frames():
        is_copy = (module, frame.f_code.co_name) == ("collections.abc", "__iter__")
        if is_copy or getattr(_state, "copying", None) == _position(frame):
            return
        if owner == "user" or module.partition(".")[0] in _READERS_OF_VARIABLES:
            for watch in watches:
                watch.note_once("variable", name)
        if module not in ("os", "collections.abc", os.path.__name__):
            return


def _position(frame: FrameType) -> tuple[object, int]:
    return frame.f_code, frame.f_lasti


class _Environ(os._Environ):
    """`os.environ`, which reports each variable that is asked for by name."""

    def __getitem__(self, key: str) -> Any:
        _hook("variable", (key,))
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        # `dict(os.environ)` asks for every one, all within one instruction of its caller.
        callers = (f for f, module, _ in _frames() if module != "collections.abc")
        _state.copying = _position(next(callers, sys._getframe()))
        return super().__iter__()


_HANDLERS: dict[str, Any] = {
    "open": _on_open,
    "os.listdir": _on_list,
    "os.scandir": _on_list,
    "glob.glob/2" if sys.version_info >= (3, 10) else "glob.glob": _on_glob,
    "pathlib.Path.glob": _on_path_glob,
    "pathlib.Path.rglob": lambda folder, pattern: _on_path_glob(folder, pattern, "**"),
    "os.mkdir": _on_mkdir,
    "os.rename": _on_rename,
    "os.link": _on_rename,
    "os.remove": _on_remove,
    "shutil.rmtree": _on_remove,
    "sqlite3.connect": _on_database,
    "ctypes.dlopen": _on_module,
    "subprocess.Popen": lambda _, words, folder, environment: _on_program(words, folder),
    "os.system": _on_program,
    "exec": lambda code: _on_module(getattr(code, "co_filename", None)),
    "import": lambda name, file, *_: _on_module(file),
    "variable": _on_variable,
}


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HANDLERS and watches and not getattr(_state, "is_busy", False):
        _state.is_busy, _state.time = True, time.time_ns()
        try:
            _HANDLERS[event](*arguments)
        except Exception:  # the call itself will say what is wrong with its arguments
            return
        finally:
            _state.is_busy = False


def claim_thread() -> None:
    """Declare that all this thread does is for one fused run, even while that has no watch."""
    _state.is_one_runs = True


def start(watch: Watch) -> None:
    """Add to `watches`. Python cannot remove a hook, so without watches it does nothing."""
    if "hook" not in _installed:
        _installed.add("hook")
        sys.addaudithook(_hook)
        os.environ.__class__ = _Environ
    _see_torch_save()
    watches.append(watch)
