"""A bandit's agent under tyro, which logs only to TensorBoard, below its working directory."""

import random
from dataclasses import dataclass

import tyro
from tensorboard.summary import Writer


@dataclass
class Args:
    seed: int = 1
    learning_rate: float = 0.2
    anneal: bool = True
    episodes: int = 60


args = tyro.cli(Args)
random.seed(args.seed)
writer, worth = Writer(f"runs/bandit__{args.seed}"), [0.0, 0.0]
for episode in range(args.episodes):
    exploring = 1 - episode / args.episodes if args.anneal else 0.9
    arm = random.randrange(2) if random.random() < exploring else worth.index(max(worth))
    reward = random.gauss(10 * arm, 8)
    worth[arm] += args.learning_rate * (reward - worth[arm])
    writer.add_scalar("charts/episodic_return", reward, episode)
writer.close()
