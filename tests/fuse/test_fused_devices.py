"""What fusion must get right on a GPU, tried with fake tensors and a stand-in for its generator."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from dlk.fuse import randomness
from dlk.fuse.randomness import StepDraws
from dlk.managers.lightning.loader import seed_for
from dlk.process.seeds import reseed


class RandomKernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.seen.append(func)
        return func(*args, **kwargs or {})


@pytest.fixture
def gpu_generator(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    return generator


@pytest.mark.parametrize("inplace", [False, True])
def test_a_gpu_draws_a_dropout_mask_with_the_kernel_of_the_run_alone(monkeypatch, inplace):
    monkeypatch.setattr(randomness, "generators", list)  # their states would be fake too
    settings = {"p": 0.5, "training": True, "inplace": inplace}

    def fused(slot, x):
        return StepDraws([0], slot, 0, 0).call(F.dropout, (x,), settings)

    with FakeTensorMode():
        x, slots = torch.ones(2, 4, device="cuda"), torch.zeros(2, dtype=torch.long, device="cuda")
        with RandomKernels() as alone:
            F.dropout(x, **settings)
        with RandomKernels() as together:
            torch.vmap(fused, randomness="same")(slots, x)
    assert together.seen == alone.seen != []


@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_a_draw_on_either_device_is_noticed_and_can_be_undone(gpu_generator, is_on_gpu):
    before = randomness.rng_state()
    with randomness.keeping_rng_state():
        torch.rand(1, generator=gpu_generator if is_on_gpu else None)
        assert randomness.rng_state() != before
    assert randomness.rng_state() == before


def test_a_step_that_draws_on_both_devices_gets_each_runs_own_numbers(gpu_generator):
    def draw():
        return torch.cat([torch.rand(2), torch.rand(2, generator=gpu_generator)])

    def twice(slot):
        draws = StepDraws([3, 4], slot, 0, 0)
        return torch.cat([draws.call(draw, (), {}), draws.call(draw, (), {})])

    together = torch.vmap(twice, randomness="same")(torch.arange(2))
    for seed, row in zip([3, 4], together, strict=True):
        reseed(seed_for("step", seed, 0, 0))
        assert row.equal(torch.cat([draw(), draw()]))
