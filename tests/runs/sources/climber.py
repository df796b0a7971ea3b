from pathlib import Path

from gear import stride


class Climber:
    """Each step adds the stride, the late module's bonus and the data's sum."""

    def __init__(self, hyperparameters):
        self.height, self.fall_at = 0, hyperparameters.get("fall_at")

    def __call__(self):
        from gear.late import bonus

        gain = sum(int(file.read_text()) for file in Path("data").glob("**/*.txt"))
        self.height += stride.LENGTH + bonus() + gain
        if self.fall_at and self.height >= self.fall_at:
            raise OSError("fell")
        if Path(".cache/act").exists():
            act = Path(".cache/act").read_text()
            Path(".cache/act").unlink()
            exec(act)
        return {"val_loss": -self.height}

    def state_dict(self):
        return self.height

    def load_state_dict(self, height):
        self.height = height
