"""A sweep's work, packed with the user's code for a process that starts from nothing."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from dlk.errors import ConfigError, Diagnostic, describe
from dlk.process import devices
from dlk.sweep.launchers.base import Task, Work
from dlk.usercode import snapshot as snapshots
from dlk.usercode.modules import is_own
from dlk.version import __version__

_for_good = contextlib.ExitStack()


class Bundle:
    """A `Work` whose own pickle needs only dlk. Unpickle its tasks with `load`."""

    def __init__(self, work: Work) -> None:
        self._version = __version__
        self._directory = os.getcwd()
        self._import_dirs = [folder for folder in map(os.path.abspath, sys.path) if is_own(folder)]
        self._snapshot = snapshots.active()
        self._packed = pack(work)
        self._work: Work | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_work": None}

    def unpack(self) -> Work:
        """Make this process like the command's: its working directory, and its modules."""
        import cloudpickle

        if self._work is None:
            if self._version != __version__:
                raise ConfigError(f"it has dlk {__version__}, and the command {self._version}")
            with contextlib.suppress(OSError):  # only relative paths need it
                os.chdir(self._directory)
            sys.path += [folder for folder in self._import_dirs if folder not in sys.path]
            _for_good.enter_context(self._snapshot.serving())
            self._work = cloudpickle.loads(self._packed)
        return self._work

    def load(self, packed: bytes) -> Any:
        import cloudpickle

        self.unpack()
        return cloudpickle.loads(packed)

    def warm(self, task: Task) -> None:
        with devices.one_thread():
            self.unpack().warm(task)

    def __call__(self, task: Task) -> str:
        try:
            self.warm(task)  # quick where the parent has, and its fault is now this task's
        except Exception as error:
            return describe(error)
        return self.unpack()(task)


def pack(value: object) -> bytes:
    import cloudpickle

    try:
        packed: bytes = cloudpickle.dumps(value)
    except Exception as error:  # the object is the user's
        hint = "Create such things inside the step that uses them, not on the Train object."
        message = f"the study cannot be sent to another process: {describe(error)}."
        raise ConfigError(Diagnostic(message, hint=hint)) from None
    return packed
