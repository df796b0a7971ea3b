from torch import nn


class ConvNet(nn.Sequential):
    def __init__(self, channels: int = 16, classes: int = 10, activation=nn.ReLU):
        super().__init__(
            nn.Conv2d(1, channels, 3, padding=1),
            nn.BatchNorm2d(channels),
            activation(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(channels * 16, classes),
        )
