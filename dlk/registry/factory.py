"""A `functools.partial` with some keywords that the run knows only once training starts."""

from __future__ import annotations

import functools
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any

_live: weakref.WeakValueDictionary[str, Factory] = weakref.WeakValueDictionary()


class Factory(functools.partial[Any]):
    """Each call asks for the `late` keywords, such as a scheduler's `total_steps`.

    Those come from a trainer, which does not pickle. So a pickle gives this very factory while its
    run lives, and elsewhere a plain partial that holds the latest answers.
    """

    late: Mapping[str, str]
    """Each such keyword, with its key in `supplies`."""
    supplies: Mapping[str, Callable[[], Any]]
    token: str

    @classmethod
    def over(
        cls,
        partial: functools.partial[Any],
        late: Mapping[str, str],
        supplies: Mapping[str, Callable[[], Any]],
    ) -> Factory:
        factory = cls(partial.func, *partial.args, **partial.keywords)
        factory.late, factory.supplies, factory.token = late, supplies, uuid.uuid4().hex
        _live[factory.token] = factory
        return factory

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        for keyword, key in self.late.items():
            if keyword not in keywords and key in self.supplies:
                self.keywords[keyword] = self.supplies[key]()
        return super().__call__(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (self.token, functools.partial(self.func, *self.args, **self.keywords))


def _revive(token: str, plain: functools.partial[Any]) -> functools.partial[Any]:
    return _live.get(token, plain)
