import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from seen import report

defaults = {"learning_rate": 0.1, "amp": True, "sizes": [8], "name": "plain"}
ConfigStore.instance().store("config", defaults)


@hydra.main(config_name="config", version_base=None)
def main(config):
    report(**OmegaConf.to_container(config))


main()
