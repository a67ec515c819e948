"""The errors that a user can correct. The command prints them without a traceback.

A message names a Python parameter in backticks, alone or with its value: `threshold=1.5`. The
command rewrites those as its flags.
"""

import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, TypeVar

Result = TypeVar("Result")

_MISSPELLING_SIMILARITY = 0.82


class NearfarError(ValueError):
    """The base class of nearfar's errors. The message names the location and the cause.

    Example:
        >>> issubclass(InputError, NearfarError), issubclass(UsageError, NearfarError)
        (True, True)
    """


class InputError(NearfarError):
    """One file or scene is invalid. The rest of a batch is still processed.

    Example:
        >>> import nearfar
        >>> nearfar.order([[0, 0, 9, 9]], ["car"])  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        nearfar.core.errors.InputError: the detections: the image size is missing...
    """


class UsageError(NearfarError):
    """The call itself is invalid: an option, a recipe or a model.

    Example:
        >>> import nearfar
        >>> nearfar.Tolerance.parse("2ft")
        Traceback (most recent call last):
        nearfar.core.errors.UsageError: `same_depth='2ft'` is not a tolerance such as 2.5m or 10%
    """


def build_ambiguity_error(subject: str, readings: Mapping[str, str]) -> InputError:
    """Return the error for input that has several valid readings, so that none is guessed.

    Args:
        subject: The location, and the value that is ambiguous.
        readings: From the parameter setting that selects a reading to its description.

    >>> readings = {"unit='m'": "meters", "unit='mm'": "millimeters"}
    >>> print(build_ambiguity_error("a.png: the depth", readings))
    a.png: the depth is ambiguous: pass `unit='m'` for meters, or `unit='mm'` for millimeters
    """
    choices = ", or ".join(f"`{setting}` for {reading}" for setting, reading in readings.items())
    return InputError(f"{subject} is ambiguous: pass {choices}")


def capture_input_error(
    function: Callable[..., Result], item: Any, *args: Any
) -> Result | InputError:
    """Return `function(item, *args)`, or the `InputError` that it raises or that `item` is.

    Running out of memory is an error of `item` too.
    """
    try:
        return item if isinstance(item, InputError) else function(item, *args)
    except InputError as error:
        return error
    except MemoryError:
        pass  # The traceback holds the allocations until the handler ends.
    return InputError(f"{getattr(item, 'source', None) or 'an input'}: out of memory")


@contextmanager
def isolate_failure(source: object) -> Iterator[None]:
    """Turn any unexpected error into an `InputError` of `source`, so that its batch continues."""
    try:
        yield
    except NearfarError:
        raise
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # Their variables may fill the memory.
        cause = (
            "out of memory"
            if isinstance(error, MemoryError)
            else f"{type(error).__name__}: {error}"
        )
        raise InputError(f"{source}: {cause}") from error


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return the suffix of a message about an unknown `name`: the closest valid name, if any."""
    closest = get_close_matches(name, list(valid_names), n=1, cutoff=0)
    return f"; did you mean {closest[0]!r}?" if closest else ""


def find_misspelled(names: Iterable[str], valid_names: Iterable[str]) -> list[str]:
    """Return the `names` that are very similar to one of `valid_names`, and have its digits.

    >>> find_misspelled(["handel", "limit 30", "zebra"], ["handle", "limit 50"])
    ['handel']
    """
    by_digits: dict[str, list[str]] = {}
    for name in valid_names:
        by_digits.setdefault(re.sub(r"\D", "", name), []).append(name)
    return [
        name
        for name in names
        if get_close_matches(
            name, by_digits.get(re.sub(r"\D", "", name), ()), 1, _MISSPELLING_SIMILARITY
        )
    ]
