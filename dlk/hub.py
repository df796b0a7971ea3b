"""Loading from Hugging Face, by name or path."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import ModuleType

from dlk.errors import ConfigError, Fault
from dlk.extras import require


@contextlib.contextmanager
def loading(name: str) -> Iterator[ModuleType]:
    """Give `transformers`, without its progress bars, and turn a failure into one message."""
    transformers = require("transformers", "A pretrained model")
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    # It warns at length about the new head, which is what fine-tuning is for.
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        hint = "Give the name of a Hugging Face model, or a folder that holds one."
        raise ConfigError(Fault(f'cannot load "{name}": {cause}', hint=hint)) from None
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
