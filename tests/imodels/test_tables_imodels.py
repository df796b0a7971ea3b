import numpy as np
import pytest
import torch
from sklearn import metrics
from torch.utils._pytree import tree_map

from dlk.data.basic import Basic
from dlk.errors import ConfigError
from dlk.imodels.classifier import Classifier
from dlk.imodels.regressor import Regressor
from dlk.models.mlp import MLP
from dlk.optim.losses import L1, MSE, CrossEntropy, Focal, Huber


def built(kind, labels, loss=None, hidden=(8,)):
    torch.manual_seed(0)
    x = np.random.default_rng(0).normal(size=50)
    table = {"x": x, "c": ["u", "v"] * 25, "label": labels(x)}
    data = Basic({"train": table, "valid": table}, target=kind.target, predict_batch_size=16)
    return data, kind(data.facts, MLP(data.facts, hidden), loss)


def evaluated(data, imodel):
    batches = list(data.val_dataloader())
    with torch.no_grad():
        scores = imodel.evaluate([imodel.evaluate_batch(batch) for batch in batches])
        return scores, [row for batch in batches for row in imodel.predict_step(batch)]


def signs(x):
    return np.where(x > 0.5, "high", np.where(x < -0.5, "low", "mid"))


def prices(x):
    return 300_000 + 50_000 * x


def train(data, imodel, epochs):
    optimizer = torch.optim.SGD(imodel.parameters(), lr=0.1)
    for _ in range(epochs):
        for batch in data.train_dataloader():
            optimizer.zero_grad()
            imodel.batch_loss(batch)[0].backward()
            optimizer.step()


def test_a_weighted_validation_loss_is_that_of_the_whole_split():
    data, imodel = built(Classifier, signs, CrossEntropy(weight={"mid": 9}))
    batch = data.splits["valid"].take(torch.arange(50))
    weights = torch.tensor([1.0, 1, 9])
    expected = torch.nn.functional.cross_entropy(imodel.model(batch), batch["label"], weights)
    assert evaluated(data, imodel)[0]["loss"] == pytest.approx(expected.item())


def test_several_labels_are_predicted_as_lists_and_scored_as_scikit_learn_does():
    x = np.random.default_rng(0).normal(size=50)
    truth, names = np.column_stack([x > 0, x < -1, abs(x) < 0.5]), np.array(["a", "b", "c"])
    table = {"x": x, "label": [";".join(names[row]) for row in truth]}
    data = Basic({"train": table, "valid": table}, label_separator=";", predict_batch_size=16)
    torch.manual_seed(0)
    imodel = Classifier(data.facts, MLP(data.facts, (8,)))
    train(data, imodel, 40)
    scores, rows = evaluated(data, imodel)
    guess = np.array([np.isin(names, row["prediction"]) for row in rows])
    assert (guess == [[row["scores"][name] > 0.5 for name in names] for row in rows]).all()
    assert 0.3 < scores["accuracy"] == metrics.accuracy_score(truth, guess) < 1
    assert scores["f1"] == pytest.approx(metrics.f1_score(truth, guess, average="macro"))
    assert scores["micro_f1"] == pytest.approx(metrics.f1_score(truth, guess, average="micro"))


def test_classifier_metrics_agree_with_scikit_learn_over_uneven_batches():
    data, imodel = built(Classifier, signs)
    train(data, imodel, 5)
    scores, rows = evaluated(data, imodel)
    truth = signs(np.random.default_rng(0).normal(size=50))
    guesses = [row["prediction"] for row in rows]
    assert scores == pytest.approx(
        {
            "loss": metrics.log_loss(truth, np.float32([[*r["scores"].values()] for r in rows])),
            "accuracy": metrics.accuracy_score(truth, guesses),
            "f1": metrics.f1_score(truth, guesses, average="macro"),
        },
        rel=1e-5,
    )


def test_regressor_learns_large_labels_with_plain_sgd_and_reports_in_their_units():
    data, imodel = built(Regressor, prices, hidden=[])
    before, _ = evaluated(data, imodel)
    everything = data.splits["train"].take(torch.arange(50))
    assert imodel.batch_loss(everything)[0].item() == pytest.approx(before["loss"], rel=1e-4)
    train(data, imodel, 10)
    scores, rows = evaluated(data, imodel)
    truth = prices(np.random.default_rng(0).normal(size=50))
    rmse = metrics.root_mean_squared_error(truth, [row["prediction"] for row in rows])
    assert scores == pytest.approx({"loss": rmse**2, "rmse": rmse}, rel=1e-3)
    assert rmse < before["rmse"] / 10


def test_regressor_predicts_several_numbers():
    data, imodel = built(Regressor, lambda x: np.stack([x, 1000 * x], axis=1))
    assert np.shape([row["prediction"] for row in evaluated(data, imodel)[1]]) == (50, 2)


@pytest.mark.parametrize(
    ("kind", "labels", "loss"),
    [(Classifier, signs, loss) for loss in (CrossEntropy(), CrossEntropy(0.1), Focal())]
    + [(Regressor, prices, loss) for loss in (MSE(), L1(), Huber())],
)
def test_steps_run_under_vmap(kind, labels, loss):
    data, imodel = built(kind, labels, loss)
    batches = [data.splits["train"].take(rows) for rows in torch.arange(20).split(10)]
    stacked = tree_map(lambda *parts: torch.stack(parts), *batches)
    for step in (imodel.batch_loss, imodel.evaluate_batch):
        together = torch.func.vmap(lambda batch, step=step: step(batch)[0])(stacked)
        torch.testing.assert_close(together, torch.stack([step(batch)[0] for batch in batches]))


def test_a_loss_of_the_other_kind_is_refused():
    with pytest.raises(ConfigError, match="a loss for classes"):
        built(Classifier, signs, MSE())
    with pytest.raises(ConfigError, match="a loss for numbers"):
        built(Regressor, prices, Focal())
