"""Changing the Trainer's settings and methods for a short time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any


@contextmanager
def swapped(owner: Any, **values: Any) -> Iterator[None]:
    """Give `owner` these attributes until the block ends.

    A method that is wrapped in this way wraps whatever a subclass has written, even if that never
    calls `super()`.
    """
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)


def wrapped(owner: Any, **wrappers: Callable[..., Any]) -> AbstractContextManager[None]:
    """Call each wrapper in place of the method of that name, and give it that method."""
    return swapped(
        owner, **{name: partial(wrappers[name], getattr(owner, name)) for name in wrappers}
    )
