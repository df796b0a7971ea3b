"""scikit-learn's bundled sample sets, for `sklearn:NAME`."""

from __future__ import annotations

import pandas as pd

from dlk.errors import ConfigError, Diagnostic, did_you_mean

NAMES = ("breast_cancer", "diabetes", "digits", "iris", "wine")


def read_sample(name: str) -> pd.DataFrame:
    if name not in NAMES:
        hint = f"{did_you_mean(name, NAMES)}There are: {', '.join(NAMES)}."
        raise ConfigError(Diagnostic(f'there is no sample set "sklearn:{name}".', hint=hint))
    # Imported here so that other data never waits for it.
    from sklearn import datasets

    bunch = getattr(datasets, f"load_{name}")()
    frame = pd.DataFrame(bunch.data, columns=[str(name) for name in bunch.feature_names])
    return frame.assign(label=bunch.target)
