import torchmetrics as tm

import dlk
from dlk.data.basic import Basic
from dlk.imodels.classifier import Classifier


@dlk.register("datamodule", "mine")
class Mine(Basic):
    pass


@dlk.register("imodel", "scored")
class Scored(Classifier):
    def setup(self, stage):
        scores = {"mse": tm.MeanSquaredError(), "rmse": tm.MeanSquaredError(squared=False)}
        self.scores = tm.MetricCollection(scores, prefix="train_")

    def on_train_batch_end(self, loss, batch, index):
        self.scores.update(batch["label"] + index / 2, batch["label"])

    def on_train_epoch_end(self):
        self.log_dict(self.scores.compute())
        self.scores.reset()
