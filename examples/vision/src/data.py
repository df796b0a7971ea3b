"""Handwritten digits, 8 by 8 pixels. `prepare_data` stands where a download would."""

from collections.abc import Callable, Sequence
from pathlib import Path

import lightning as L
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, Dataset


class Shift:
    """Rolls an image by up to `pixels` along each axis."""

    def __init__(self, pixels: int = 1):
        self.pixels = pixels

    def __call__(self, image):
        shifts = torch.randint(-self.pixels, self.pixels + 1, (2,))
        return image.roll(shifts.tolist(), dims=(-2, -1))


class Noise:
    def __init__(self, std: float = 0.1):
        self.std = std

    def __call__(self, image):
        return image + self.std * torch.randn_like(image)


class Images(Dataset):
    def __init__(self, file: Path, transforms: Sequence[Callable] = ()):
        with np.load(file) as arrays:
            self.images = torch.tensor(arrays["images"], dtype=torch.float32)[:, None] / 16
            self.labels = torch.tensor(arrays["labels"])
        self.transforms = transforms

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        for transform in self.transforms:
            image = transform(image)
        return image, self.labels[index]


class Digits(L.LightningDataModule):
    def __init__(
        self, data_dir: str = "data", batch_size: int = 64, transforms: Sequence[Callable] = ()
    ):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.folder = Path(data_dir)

    def prepare_data(self):
        if (self.folder / "test.npz").exists():
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        digits = load_digits()
        order = np.random.default_rng(0).permutation(len(digits.target))
        for split, rows in zip(
            ("train", "val", "test"), np.split(order, [1200, 1500]), strict=True
        ):
            np.savez(self.folder / split, images=digits.images[rows], labels=digits.target[rows])

    def setup(self, stage):
        if stage == "fit":
            self.train_set = Images(self.folder / "train.npz", self.hparams.transforms)
            self.val_set = Images(self.folder / "val.npz")
        else:
            self.test_set = Images(self.folder / "test.npz")

    def train_dataloader(self):
        return DataLoader(self.train_set, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, self.hparams.batch_size)

    def test_dataloader(self):
        return DataLoader(self.test_set, self.hparams.batch_size)

    def predict_dataloader(self):
        return self.test_dataloader()
