"""Texts as a frozen encoder's vectors, each computed once and kept on disk by content."""

from __future__ import annotations

import contextlib
import hashlib
import json
import sys
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import track
from torch import Tensor

from dlk.cache import cache_folder
from dlk.data.language.encoder import Encoder
from dlk.data.table import Table, file_error
from dlk.files import replacing
from dlk.process import signals

KEY = "features"
"""The batch key of the vectors."""
TEXTS_PER_FILE = 1024

Texts = tuple[str, ...]


class Features:
    """The vectors of some tables' distinct texts. Making one encodes nothing.

    The encoder's folder holds files of keys and vectors, which appear whole and never change. So
    only encoding needs the folder's lock, and a kill loses at most one file's work.
    """

    def __init__(self, encoder: Encoder, tables: Iterable[Table], columns: Sequence[str]) -> None:
        self.encoder, self.columns = encoder, columns
        self.folder = cache_folder() / "features" / encoder.key[:32]
        distinct = {texts for table in tables for texts in self._texts_of(table)}
        # Neither the order of the rows nor a kill changes a batch, and with it the rounding.
        self._texts = sorted(distinct, key=lambda texts: (-sum(map(len, texts)), texts))
        self._places = {_key(texts): place for place, texts in enumerate(self._texts)}
        self._has = np.zeros(len(distinct), bool)
        self._seen: set[Path] = set()
        self.vectors = torch.empty(len(distinct), encoder.width, dtype=torch.float32)

    def describe(self) -> str:
        encoder = self.encoder
        vectors = f"{encoder.width} numbers a row ({encoder.pooling} pooling)"
        return f'"{encoder.name}": frozen, and gives {vectors}, which are kept in {self.folder}'

    def places_of(self, table: Table) -> Tensor:
        return torch.tensor([self._places[_key(texts)] for texts in self._texts_of(table)])

    def load(self) -> bool:
        """Take in what the folder has gained. Whether every text now has its vector."""
        for path in [] if self._has.all() else sorted(set(self.folder.glob("*.npz")) - self._seen):
            # What a damaged file held is encoded again, and written over it.
            with contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
                self._read(path)
                self._seen.add(path)
        return bool(self._has.all())

    def complete(self, device: torch.device) -> None:
        """Encode the texts that no command has."""
        if self.load():
            return
        try:
            with self._locked():
                if not self.load():
                    self._encode_missing(device)
        except OSError as error:
            message = f"the vectors cannot be kept here: {error.strerror or error}."
            hint = "The environment variable DLK_CACHE names another folder."
            raise file_error(self.folder, message, hint) from None
        finally:
            self.encoder.unload()

    def _texts_of(self, table: Table) -> Iterator[Texts]:
        return zip(*map(table.texts, self.columns), strict=True)

    def _read(self, path: Path) -> None:
        with np.load(path) as file:
            places = np.array([self._places.get(key.tobytes(), -1) for key in file["keys"]])
            if (wanted := places >= 0).any():
                self._keep(places[wanted], file["vectors"][wanted])

    def _keep(self, places: np.ndarray, vectors: np.ndarray) -> None:
        self.vectors.numpy()[places] = vectors
        self._has[places] = True

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        lock, patience = FileLock(self.folder / ".lock"), 0
        while not lock.is_locked:
            _obey_signals()
            try:
                lock.acquire(timeout=patience)
            except Timeout:
                if not patience:
                    print(
                        f'Waiting while another process runs "{self.encoder.name}".',
                        file=sys.stderr,
                    )
                patience = 1
        try:
            yield
        finally:
            lock.release()

    def _encode_missing(self, device: torch.device) -> None:
        missing, began = np.flatnonzero(~self._has), time.monotonic()
        print(f'Encoding {len(missing):,} texts with "{self.encoder.name}".', file=sys.stderr)
        console = Console(stderr=True)
        starts = range(0, len(missing), TEXTS_PER_FILE)
        quiet = not console.is_terminal
        for start in track(starts, "Encoding", console=console, transient=True, disable=quiet):
            _obey_signals()
            places = missing[start : start + TEXTS_PER_FILE]
            rows = [self._texts[place] for place in places]
            vectors = self.encoder.encode(list(zip(*rows, strict=True)), device).numpy()
            keys = b"".join(map(_key, rows))
            with replacing(self.folder / f"{hashlib.sha256(keys).hexdigest()[:32]}.npz") as file:
                np.savez(file, keys=np.frombuffer(keys, "V16"), vectors=vectors)
            self._keep(places, vectors)
        print(f"That took {time.monotonic() - began:.0f} s.", file=sys.stderr)


class FeatureRows:
    """One split. Its `features` must be complete before a batch is taken."""

    has_one_shape = True

    def __init__(self, features: Features, table: Table, labels: dict[str, Tensor]) -> None:
        self.features, self.labels = features, labels
        self.places = features.places_of(table)

    def __len__(self) -> int:
        return len(self.places)

    def take(self, indices: Tensor) -> dict[str, Tensor]:
        batch = {KEY: self.features.vectors.index_select(0, self.places[indices])}
        return batch | {name: values[indices] for name, values in self.labels.items()}


class InputRows:
    """A trained run's new input, which is encoded a batch at a time and not kept."""

    def __init__(
        self,
        encoder: Encoder,
        table: Table,
        columns: Sequence[str],
        labels: dict[str, Tensor],
        may_use_gpu: bool,
    ) -> None:
        self.encoder, self.labels = encoder, labels
        self.texts = [table.strings(name) for name in columns]
        self.device = torch.device("cuda" if may_use_gpu and torch.cuda.is_available() else "cpu")

    def __len__(self) -> int:
        return len(self.texts[0])

    def take(self, indices: Tensor) -> dict[str, Tensor]:
        columns = [[texts[row] for row in indices.tolist()] for texts in self.texts]
        batch = {KEY: self.encoder.encode(columns, self.device)}
        return batch | {name: values[indices] for name, values in self.labels.items()}


def _key(texts: Texts) -> bytes:
    return hashlib.blake2b(json.dumps(texts).encode(), digest_size=16).digest()


def _obey_signals() -> None:
    if signals.received():
        raise signals.Interrupted
