"""Gradient descent under Hydra, with a config group for the solver."""

import logging

import hydra


@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(config):
    position, speed = 1.0, 0.0
    for epoch in range(config.epochs):
        speed = config.solver.momentum * speed - config.solver.lr * 2 * position
        position += speed
        logging.getLogger(__name__).info("epoch %d: val/loss=%r", epoch, position**2)


main()
