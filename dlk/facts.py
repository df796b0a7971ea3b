"""What the data says about itself, so that a user never types it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from dlk.errors import ConfigError, Diagnostic


@dataclass(frozen=True)
class Facts:
    """Given to any component with a parameter annotated `dlk.Facts`.

    Every field holds plain values (no tensors, arrays or paths): facts are stored in each
    checkpoint, which must load without running code.
    """

    inputs: list[str] = field(default_factory=list)
    """The batch keys that a model reads."""
    input_width: int | None = None
    """How many numbers those keys hold per row, flattened and joined."""
    label: str = "label"
    """The batch key of the target."""
    classes: list[Any] = field(default_factory=list)
    """The original labels, in the order of their indices; empty for regression."""
    output_width: int = 1
    """How many numbers a model returns per row or token: one per class, or per target."""
    vocabulary_size: int | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict, repr=False)
    """What the datamodule fitted on the training split. Its layout is the datamodule's own."""
    task: str = ""
    """For language data, the datamodule's name: "text", "tokens", "ranking" or "parallel_text"."""
    multilabel: bool = False
    """A row may have any number of the classes: its target is a 0 or a 1 for each."""

    @property
    def num_classes(self) -> int:
        return len(self.classes)


def require_task(facts: Facts, who: str, *tasks: str) -> None:
    """Refuse a component that was given another task's datamodule."""
    if facts.task not in tasks:
        wanted = " or ".join(f'"{task}"' for task in tasks)
        found = f', not "{facts.task}"' if facts.task else ""
        raise ConfigError(f"{who} needs the datamodule {wanted}{found}.")
    if "encoder" in facts.preprocessing:
        message = f"{who} reads words, but the datamodule's `encoder` gives vectors."
        raise ConfigError(Diagnostic(message, hint='Use the model "mlp", or remove `encoder`.'))
