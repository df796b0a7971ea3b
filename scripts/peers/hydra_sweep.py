"""Hydra + Lightning: `hydra_sweep.py -m lr=0.01,0.03 hydra/launcher=joblib`."""

import json
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from lightning_run import train
from omegaconf import DictConfig


@hydra.main(version_base=None, config_path=".", config_name="hydra_sweep")
def main(config: DictConfig) -> None:
    folder = HydraConfig.get().runtime.output_dir
    accuracy = train(config.lr, config.hidden, config.seed, config.epochs, folder)
    Path(folder, "metrics.json").write_text(json.dumps({"test_accuracy": accuracy}))


if __name__ == "__main__":
    main()
