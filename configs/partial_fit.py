"""A scikit-learn classifier for the `steps` manager. A step is one pass over the training rows."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split


class Digits:
    def __init__(self, hyperparameters):
        pixels, labels = load_digits(return_X_y=True)
        self.x, self.val_x, self.y, self.val_y = train_test_split(
            pixels / 16, labels, test_size=0.2, random_state=0
        )
        # Without a random_state it shuffles with NumPy's generator, which dlk seeds at each step.
        self.model = SGDClassifier(**hyperparameters)

    def __call__(self):
        self.model.partial_fit(self.x, self.y, classes=np.arange(10))
        return {"val_accuracy": self.model.score(self.val_x, self.val_y)}

    def state_dict(self):
        return {"model": self.model}

    def load_state_dict(self, state):
        self.model = state["model"]
