"""Loading from Hugging Face, by name or path."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from dlk.errors import ConfigError, Diagnostic
from dlk.extras import require
from dlk.hashing import hash_file, hash_text

# Each in the order in which transformers looks for them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")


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
        raise ConfigError(Diagnostic(f'cannot load "{name}": {cause}', hint=hint)) from None
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def digest(name: str) -> str:
    """A hash of the files that make a model what it is. Those of a named model are downloaded."""
    with loading(name) as transformers:
        transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)

        def first_of(*files: str) -> list[Path]:
            for file in files:
                with contextlib.suppress(OSError):
                    if found := transformers.utils.cached_file(name, file):
                        return [Path(found)]
            return []

        weights = first_of(*_WEIGHTS)
        if not weights:
            raise OSError("it has no weights.")
        if weights[0].suffix == ".json":
            shards = sorted(set(json.loads(weights[0].read_text())["weight_map"].values()))
            weights = [Path(transformers.utils.cached_file(name, shard)) for shard in shards]
        paths = [*weights, *first_of("config.json"), *first_of(*_VOCABULARIES)]
        return hash_text(map(hash_file, paths))
