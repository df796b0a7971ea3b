import os
import time


class Level:
    def __init__(self, hyperparameters):
        self.level = hyperparameters["level"]

    def __call__(self):
        if os.path.exists(f"raise-{self.level}"):
            raise OSError("it broke")
        if os.path.exists(f"slow-{self.level}"):
            time.sleep(0.1)
        return {"val_loss": self.level}

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass
