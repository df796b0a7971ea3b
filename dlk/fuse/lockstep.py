"""One training step for members that stand at the same place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dlk.fuse.batched import Batched, tensors_of
from dlk.fuse.member import Member
from dlk.fuse.stack import Stack, linear_weights
from dlk.fuse.trial_step import TrialResult
from dlk.registry.hooks import is_users


class Lockstep:
    """The members are left holding views of the stack, so they save by themselves, and the next
    stack takes over from them when the group changes."""

    def __init__(self, members: Sequence[Member], trial: TrialResult) -> None:
        self.members, first, self._validates = list(members), members[0], trial.validates
        self._batched = Batched([each.parts for each in members])
        owns = [tensors_of(each.imodel) for each in members]
        # Others' code may rely on the memory layout of the views that they are lent.
        is_foreign = any(map(is_users, first.imodel.modules()))
        transposed = () if is_foreign else linear_weights(first.imodel)
        stack = Stack(owns[0], first.optimizer, len(members), trial.trained, transposed)
        stack.gather(owns, [each.optimizer for each in members], first.step)
        stack.lend()
        stack.clip_by([each.clipping for each in members])
        self._stack, self._leaves = stack, [stack.tensors[name] for name in stack.trained]
        self._loss_totals = torch.stack([each.loss_total for each in members])
        for member, total in zip(members, self._loss_totals, strict=True):
            member.loss_total = total

    def step(self) -> int:
        """Train every member on its next batch, and return how many items that held."""
        epoch, index = self.members[0].epoch, self.members[0].batch
        batch = self._batched.feed.batch(epoch, index)
        losses, size = self._batched.losses(self._stack.tensors, batch, epoch, index)
        self._stack.descend(torch.autograd.grad(losses.sum(), self._leaves))
        self._loss_totals.add_(losses.detach(), alpha=size)
        return size

    def validate(self) -> Sequence[list[Any] | None]:
        """Call after `step`. Each member's outputs, if an epoch has ended and they are batched."""
        first = self.members[0]
        if not self._validates or (first.step + 1) % first.batches:
            return [None] * len(self.members)
        return self._batched.evaluate(self._stack.tensors, first.parts.datamodule.val_dataloader())
