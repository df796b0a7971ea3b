import random


class Descent:
    def __init__(self, hyperparameters):
        self.lr, self.x = hyperparameters["lr"], 1.0

    def __call__(self):
        self.x -= self.lr * (2 * self.x + random.gauss(0, 0.1))
        return {"val_loss": self.x**2}

    def state_dict(self):
        return {"x": self.x}

    def load_state_dict(self, state):
        self.x = state["x"]
