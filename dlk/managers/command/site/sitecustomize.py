"""Every Python that a command starts imports this first, and then runs the user's code as it was.

That may be any Python 3 in any environment, so this needs nothing but what is built in. The folder
that `_DLK_CODE` names holds `snapshot`, with the text of each file by its real path. The path and
text of each file of the user's that is run or imported are appended to `used` there.
"""

# mypy: ignore-errors
import marshal
import os
import sys
from importlib import machinery

_HOME = os.path.dirname(os.path.abspath(__file__))
_LIBRARIES = (
    os.path.dirname(os.__file__),
    os.path.dirname(os.path.dirname(os.path.dirname(_HOME))),
)
_LIBRARIES = tuple(os.path.realpath(folder) + os.sep for folder in _LIBRARIES)
_FOLDER = os.environ.get("_DLK_CODE", "")
_snapshot = {}


def _is_own(file):
    is_installed = "site-packages" in file or "dist-packages" in file
    if is_installed or not file.endswith(".py"):
        return False
    return not os.path.realpath(file).startswith(_LIBRARIES)


def _on_disk(file):
    try:
        with open(file, "rb") as source:
            return source.read()
    except OSError:
        return None


def _use(file):
    file = os.path.realpath(file)
    text = _snapshot[file] if file in _snapshot else _on_disk(file)
    try:
        with open(os.path.join(_FOLDER, "used"), "ab", buffering=0) as used:
            used.write(marshal.dumps((os.fsencode(file), text), 2))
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

        for folder in path or sys.path:
            for ending in (os.sep + "__init__.py", ".py"):
                file = os.path.realpath(os.path.join(folder, name.rpartition(".")[2] + ending))
                if file in _snapshot:
                    return spec_from_file_location(name, file, loader=_Loader(name, file))
        return None


class _EditedScript:
    """A path hook. Python asks those about its script, in case that is an archive with a main."""

    def __init__(self, path):
        is_script = _is_own(path) and (os.path.isfile(path) or os.path.realpath(path) in _snapshot)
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
    saved = _on_disk(os.path.join(_FOLDER, "snapshot")) if _FOLDER else None
    if saved:
        _snapshot.update((os.fsdecode(file), text) for file, text in marshal.loads(saved))
        import importlib.util  # noqa: F401 (now, as the finder cannot find what it needs itself)

        sys.meta_path.insert(sys.meta_path.index(machinery.PathFinder), _Modules)
        sys.path_hooks.insert(0, _EditedScript)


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
    _give_way()
    _install()
