import json

import pytest

from dlk.config import load_plan
from dlk.errors import ConfigError

STUDY = """{
  root: {
    _name: "study"
    SEARCH
    config: {save_dir: "runs", width: 8}
    task: {
      manager: {_name: "lightning", config: {max_epochs: 20}}
      imodel: {
        _name: "classifier"
        model: {_name: "mlp", config: {dropout: 0.1}}
        optimizer: {_name: "adamw"}
      }
    }
  }
  TOP
}"""


class Configs:
    """Writes configs and presets to a folder and plans them."""

    def __init__(self, folder):
        self.folder = folder
        self.file = folder / "study.hjson"

    def preset(self, name, text):
        file = self.folder / "presets" / f"{name}.hjson"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, "utf-8")
        return file

    def plan(self, text, *overrides, **options):
        self.file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_plan(self.file, overrides=overrides, **options)

    def names(self, text, *overrides, **options):
        return [run.name for run in self.plan(text, *overrides, **options).runs]

    def values(self, config_block):
        """root.config of each run, given its text."""
        return [run.root["config"] for run in self.plan(f"root: {{config: {config_block}}}").runs]

    def faults(self, text, *overrides, **options):
        with pytest.raises(ConfigError) as raised:
            self.plan(text, *overrides, **options)
        assert all(fault.place for fault in raised.value.faults)
        return raised.value.faults

    def dumped(self, plan, index=0, **saved):
        return json.dumps(plan.dump(plan.runs[index], **saved), indent=2)

    @staticmethod
    def study(search="", top=""):
        """A small study with `search` on line 4, inside root, and `top` beside root."""
        return STUDY.replace("SEARCH", search).replace("TOP", top)


@pytest.fixture
def configs(tmp_path):
    return Configs(tmp_path)
