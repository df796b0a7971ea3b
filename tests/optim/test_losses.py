import math

import pytest
import torch
from torch.nn import functional as F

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
