"""Changing the Trainer's settings and methods for a short time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NoReturn

import transformers


def unsupported(what: str) -> NoReturn:
    """Refuse a trainer whose inside is not as we rely on it to be."""
    raise RuntimeError(
        f"{what}, so with transformers {transformers.__version__} BatchSamplerTrainer cannot give "
        "the plain trainer's result; install another release, or use the plain trainer with "
        "unpad(model)"
    )


def member(owner: Any, name: str) -> Any:
    """Return a member that we replace. Were it gone, nothing would read the replacement."""
    if not hasattr(owner, name):
        unsupported(f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}")
    return getattr(owner, name)


@contextmanager
def swapped(owner: Any, **values: Any) -> Iterator[None]:
    """Give these attributes of `owner` other values until the block ends.

    A method that is replaced in this way hides whatever a subclass has written, even if that never
    calls `super()`.
    """
    for name in values:
        member(owner, name)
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
        owner, **{name: partial(wrappers[name], member(owner, name)) for name in wrappers}
    )
