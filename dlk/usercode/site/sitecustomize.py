"""Every Python that a command starts imports this first, and then runs the user's code as it was.

That may be any Python 3 in any environment, so this needs nothing but what is built in. The folder
that `_DLK_CODE` names holds the snapshot in two files, `others` and `own`. Each has the length of
its index, that index of real paths and lengths, and then the texts. The path and text of each file
of the user's that is run or imported are appended to `used` there.
"""

# mypy: ignore-errors
import marshal
import os
import sys
from importlib import machinery

_HOME = os.path.dirname(os.path.abspath(__file__))
_LIBRARIES = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(_HOME)))
_LIBRARIES = tuple(os.path.realpath(folder) + os.sep for folder in _LIBRARIES)
_FOLDER = os.environ.get("_DLK_CODE", "")
_snapshot = {}
"""Where each text lies, by its real path in bytes."""
_names = set()
"""The modules that it may hold, by their last names."""


def _is_own(file):
    is_installed = "site-packages" in file or "dist-packages" in file
    if is_installed or not file.endswith(".py") or file.startswith(_LIBRARIES):
        return False
    return not os.path.realpath(file).startswith(_LIBRARIES)


def _on_disk(file, start=0, length=-1):
    try:
        with open(file, "rb") as source:
            source.seek(start)
            return source.read(length)
    except OSError:
        return None


def _is_saved(file):
    return os.fsencode(os.path.realpath(file)) in _snapshot


def _use(file):
    file = os.fsencode(os.path.realpath(file))
    text = _on_disk(*_snapshot[file]) if file in _snapshot else None
    text = _on_disk(file) if text is None else text
    try:
        with open(os.path.join(_FOLDER, "used"), "ab", buffering=0) as used:
            used.write(marshal.dumps((file, text), 2))
    except OSError:  # this process has outlived its run
        pass
    return text


class _Loader(machinery.SourceFileLoader):
    """Without bytecode files, which miss an edit within the second."""

    def get_code(self, name):
        return self.source_to_code(_use(self.path), self.path)


class _Modules:
    """Stands just before Python's finder of files, and after it for an editable install's."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        others = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        specs = (f.find_spec(name, path, target) for f in others if hasattr(f, "find_spec"))
        spec = next(filter(None, specs), None)
        if not (spec and spec.loader):
            return cls._deleted(name, path) or spec
        if type(spec.loader) is machinery.SourceFileLoader and _is_own(spec.origin):
            spec.loader = _Loader(name, spec.origin)
        return spec

    @staticmethod
    def _deleted(name, path):
        from importlib.util import spec_from_file_location

        last = name.rpartition(".")[2]
        # Most imports that fail are a library's tries, and a real path is slow to find.
        for folder in (path or sys.path) if os.fsencode(last) in _names else ():
            for ending in (os.sep + "__init__.py", ".py"):
                file = os.path.realpath(os.path.join(folder, last + ending))
                if _is_saved(file):
                    return spec_from_file_location(name, file, loader=_Loader(name, file))
        return None


class _EditedScript:
    """A path hook. Python asks those about its script, in case that is an archive with a main."""

    def __init__(self, path):
        is_script = _is_own(path) and (os.path.isfile(path) or _is_saved(path))
        self.path, self.text = path, is_script and _use(path)
        if not is_script or self.text == _on_disk(path):
            raise ImportError

    def find_spec(self, name, target=None):
        if name != "__main__":
            return None
        sys.path[sys.path.index(self.path)] = os.path.dirname(os.path.realpath(self.path))
        return machinery.ModuleSpec(name, self, origin=self.path)

    def get_code(self, name):
        self.code = compile(self.text, self.path, "exec", dont_inherit=True)
        # A script has no spec, and multiprocessing goes by that.
        return compile("__spec__ = __package__ = None; exec(__loader__.code)", __file__, "exec")


def _install():
    packs = [os.path.join(_FOLDER, name) for name in ("others", "own")]
    if _FOLDER and all(map(os.path.exists, packs)):
        for pack in packs:
            start = 8 + int.from_bytes(_on_disk(pack, 0, 8), "big")
            for file, length in marshal.loads(_on_disk(pack, 8, start - 8)):
                _snapshot[file], start = (pack, start, length), start + length
        for file in _snapshot:
            _names.update(file[:-3].rsplit(b"/", 2)[1:])
        import importlib.util  # noqa: F401 (now, as the finder cannot find what it needs itself)

        sys.meta_path.insert(sys.meta_path.index(machinery.PathFinder), _Modules)
        sys.path_hooks.insert(0, _EditedScript)


def _observe():
    if os.environ.get("_DLK_WATCH") and hasattr(sys, "addaudithook"):
        import _dlk_observer

        _dlk_observer.start(_dlk_observer.Watch(*os.environ["_DLK_WATCH"].split("\n")))


def _give_way():
    """To the `sitecustomize` that this one hides, if there is one."""
    sys.path[:] = [folder for folder in sys.path if folder != _HOME]
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError:
        pass
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    if "_DLK_ARGS" in os.environ:
        __import__("_dlk_parsers").install()
    _observe()
    _give_way()
    _install()
