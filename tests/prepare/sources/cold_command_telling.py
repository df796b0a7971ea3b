import os

import torch

import dlk


def tell(what):
    with open("calls", "a") as file:
        file.write(f"{what} {os.getpid()}\n")


@dlk.register("model", "telling")
class Telling(torch.nn.Module):
    def __init__(self, facts: dlk.Facts, dies: bool = False):
        super().__init__()
        tell("built")
        if dies:
            os._exit(7)
        self.first, self.second = torch.nn.Linear(1, 3), torch.nn.Linear(3, 3)

    def forward(self, batch):
        tell("forward")
        return self.second(self.first(batch["sepal length (cm)"][:, None]))
