import math

import pytest
import torch
from torch.nn import functional as F

from dlk.errors import ConfigError
from dlk.facts import Facts
from dlk.optim.losses import CrossEntropy, Focal

LOGITS = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 3, -100, 1, 2, 2])


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_cross_entropy_is_torchs(smoothing):
    expected = F.cross_entropy(LOGITS, LABELS, label_smoothing=smoothing)
    torch.testing.assert_close(CrossEntropy(smoothing)(LOGITS, LABELS), expected)


def test_focal_weighs_each_row_by_its_doubt():
    torch.testing.assert_close(Focal(0)(LOGITS, LABELS), F.cross_entropy(LOGITS, LABELS))
    assert Focal(2)(torch.zeros(1, 2), LABELS[:1]) == pytest.approx(math.log(2) / 4)


def test_focal_has_a_finite_gradient_when_the_model_is_sure():
    logits = torch.tensor([[200.0, 0.0]], requires_grad=True)
    Focal(0.5)(logits, LABELS[:1]).backward()
    assert logits.grad.isfinite().all()


def fitted(loss, multilabel=False):
    counted = {"counts": [1, 2, 2, 5], "rows": 10}
    loss.fit(Facts(classes=list("abcd"), preprocessing=counted, multilabel=multilabel))
    return loss


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize(
    ("weight", "meant"),
    [
        ([1, 0, 3, 2], [1.0, 0, 3, 2]),
        ({"c": 3}, [1.0, 1, 3, 1]),
        ("balanced", [2.5, 1.25, 1.25, 0.5]),
    ],
)
def test_weights_are_torchs(weight, meant, smoothing):
    expected = F.cross_entropy(LOGITS, LABELS, torch.tensor(meant), label_smoothing=smoothing)
    torch.testing.assert_close(fitted(CrossEntropy(smoothing, weight))(LOGITS, LABELS), expected)
    if not smoothing:
        torch.testing.assert_close(fitted(Focal(0, weight))(LOGITS, LABELS), expected)


@pytest.mark.parametrize("loss", [CrossEntropy(0, "balanced"), Focal(0, "balanced")])
def test_several_labels_are_each_a_yes_or_a_no(loss):
    targets, rarity = (LOGITS.flip(0) > 0).float(), torch.tensor([9.0, 4, 4, 1])
    expected = F.binary_cross_entropy_with_logits(LOGITS, targets, pos_weight=rarity)
    torch.testing.assert_close(fitted(loss, multilabel=True)(LOGITS, targets), expected)


@pytest.mark.parametrize(
    ("weight", "message"),
    [([1, 2], "2 numbers, and there are 4"), ({"e": 1}, 'no class "e"'), ([0] * 4, "not all 0")],
)
def test_weights_that_fit_no_classes_are_refused(weight, message):
    with pytest.raises(ConfigError, match=message):
        fitted(CrossEntropy(weight=weight))


def test_boolean_classes_are_weighed_by_their_names_in_a_config():
    loss = CrossEntropy(weight={"true": 3})
    loss.fit(Facts(classes=[False, True]))
    assert loss.weights.tolist() == [1, 3]
