"""The Hydra script that study.hjson replaces."""

import hydra
import lightning as L


@hydra.main(config_path=".", config_name="hydra", version_base="1.3")
def main(config):
    L.seed_everything(config.seed)
    parts = hydra.utils.instantiate(config, _convert_="all")
    parts["trainer"].fit(parts["model"], parts["data"])
    parts["trainer"].test(datamodule=parts["data"], ckpt_path="best", weights_only=False)


if __name__ == "__main__":
    main()
