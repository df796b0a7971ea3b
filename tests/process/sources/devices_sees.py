import json
import os

import dlk


@dlk.register("manager", "sees")
class Sees:
    def __init__(self, context: dlk.RunContext, gpus: int):
        self.folder = context.folder.path

    @classmethod
    def gpus_wanted(cls, arguments):
        return arguments["gpus"]

    def fit(self, model, datamodule):
        (self.folder / "seen.json").write_text(json.dumps(os.getenv("CUDA_VISIBLE_DEVICES")))

    def test(self, model, datamodule):
        return {}
