"""A GAN that learns a ring of points, written for LightningCLI."""

import math

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI, OptimizerCallable
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader


class MLP(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, width: int = 64):
        layers = nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, outputs)
        super().__init__(layers[0], nn.LeakyReLU(0.2), layers[1], nn.LeakyReLU(0.2), layers[2])


class Ring(pl.LightningDataModule):
    def __init__(self, size: int = 2048, batch_size: int = 64):
        super().__init__()
        self.size, self.batch_size = size, batch_size

    def setup(self, stage):
        chance = torch.Generator().manual_seed(0)
        angles = 2 * math.pi * torch.rand(self.size + 1024, generator=chance)
        points = 2 * torch.column_stack([angles.cos(), angles.sin()])
        self.train_set, self.val_set, self.test_set = points.split([self.size, 512, 512])

    def train_dataloader(self):
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, 512)

    def test_dataloader(self):
        return DataLoader(self.test_set, 512)


class GAN(pl.LightningModule):
    def __init__(
        self,
        generator: nn.Module,
        critic: nn.Module,
        latent: int = 4,
        opt_g: OptimizerCallable = torch.optim.Adam,
        opt_d: OptimizerCallable = torch.optim.Adam,
    ):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic, self.latent = generator, critic, latent
        self.opt_g, self.opt_d = opt_g, opt_d

    def forward(self, count: int):
        return self.generator(torch.randn(count, self.latent, device=self.device))

    def training_step(self, real, batch_idx):
        opt_g, opt_d = self.optimizers()
        fake = self(len(real))
        d_loss = (softplus(-self.critic(real)) + softplus(self.critic(fake.detach()))).mean()
        self.descend(opt_d, d_loss)
        g_loss = softplus(-self.critic(fake)).mean()
        self.descend(opt_g, g_loss)
        self.log_dict({"d_loss": d_loss, "g_loss": g_loss}, on_step=False, on_epoch=True)

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def energy_distance(self, real):
        """Near zero where the generator's points are spread as the real ones are."""
        fake = self(len(real))
        across, among = torch.cdist(real, fake), torch.cdist(real, real) + torch.cdist(fake, fake)
        return 2 * across.mean() - among.mean()

    def validation_step(self, real, batch_idx):
        self.log("val_distance", self.energy_distance(real))

    def test_step(self, real, batch_idx):
        self.log("test_distance", self.energy_distance(real))

    def configure_optimizers(self):
        return self.opt_g(self.generator.parameters()), self.opt_d(self.critic.parameters())


if __name__ == "__main__":
    LightningCLI(GAN, Ring)
