"""A study of one LightningModule that brings its own loaders."""

import contextlib
import signal

import pytest

import dlk
from dlk.process import signals


class Study:
    def __init__(self, lab, monkeypatch):
        self.lab, self.monkeypatch = lab, monkeypatch

    def use(self, module, callback=None, **arguments):
        self.module = module
        dlk.register("imodel", module.__name__)(module)
        self.arguments = {"max_epochs": 3, "accelerator": "cpu"} | arguments
        manager = {"_name": "lightning", "config": self.arguments}
        if callback:
            dlk.register("callback", callback.__name__)(callback)
            manager["callback"] = {"_name": callback.__name__}
        self.lab.config["root"] = {
            "config": {"save_dir": "runs", "threads": 1},
            "task": {"imodel": {"_name": module.__name__}, "manager": manager},
        }

    def train(self, *overrides, **options):
        [run] = self.lab.train(*overrides, **options)
        return run

    def notices(self, run):
        return " ".join(self.lab.record(run.path)["notices"])

    @contextlib.contextmanager
    def stopping(self, steps):
        """Signal each attempt after so many steps, and once more when its test begins."""
        due, began, tests = dlk.RunContext.checkpoint_due, {}, []

        def stop_soon(context, step, every):
            if step >= began.setdefault(context, step) + steps:
                signals.request(signal.SIGTERM)
            return due(context, step, every)

        def stop_first_test(module):
            tests.append(module)
            if len(tests) == 1:
                signals.request(signal.SIGTERM)

        with self.monkeypatch.context() as patch:
            patch.setattr(dlk.RunContext, "checkpoint_due", stop_soon)
            patch.setattr(self.module, "on_test_start", stop_first_test)
            yield

    def stop_after(self, steps, *overrides, **options):
        with self.stopping(steps), pytest.raises(SystemExit):
            self.train(*overrides, **options)

    def train_with_stops(self, *overrides, steps=3, **options):
        """Returns the run, and the number of attempts that it took."""
        with self.stopping(steps):
            for attempts in range(1, 20):
                with contextlib.suppress(SystemExit):
                    return self.train(*overrides, **options), attempts
        raise AssertionError("it makes no progress")


@pytest.fixture
def study(lab, monkeypatch):
    return Study(lab, monkeypatch)
