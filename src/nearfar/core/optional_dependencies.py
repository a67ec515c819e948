"""Errors for the optional dependencies that the base install omits."""

from collections.abc import Iterator
from contextlib import contextmanager

from nearfar.core.errors import UsageError


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` into a `UsageError` that says how to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{feature} needs {error.name}, which comes with nearfar's [{extra}] extra: "
            f'in a clone, run pip install ".[{extra}]"'
        ) from None
