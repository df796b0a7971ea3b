import os
from pathlib import Path

from shop.prices import PRICE

import dlk
from dlk.process import devices

with open("script-ran", "a") as file:
    file.write("once")
devices.can_fork = lambda threads: False  # as on macOS, or once CUDA has started


@dlk.register("manager", "from_main")
class FromMain:
    def __init__(self, x: int = 0):
        self.x = x

    def fit(self, model, datamodule):
        pass

    def test(self, model, datamodule):
        return {"val_loss": self.x * PRICE + self.extra, "pid": os.getpid()}


class Mine(dlk.Train):
    def get_manager(self, config, name):
        manager = super().get_manager(config, name)
        manager.extra = self.extra + len(self.configs) + int(Path("relative.txt").read_text())
        return manager


train = Mine("study.hjson", workers=2)
train.extra = 10
results = train.run()
assert os.getpid() not in [result.metrics["pid"] for result in results]
print([result.metrics["val_loss"] for result in results])
