"""Configuration schemas, validated with pydantic."""

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from nearfar.core.errors import UsageError, suggest_name

Schema = TypeVar("Schema", bound=BaseModel)


def to_list(value: Any) -> Any:
    """Return `value` as a list: YAML files often omit the brackets around a single item."""
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _parse_names(value: Any) -> list[Any]:
    return [str(name) if type(name) is int else name for name in to_list(value)]


Names = Annotated[tuple[str, ...], BeforeValidator(_parse_names)]
"""One or more class names. Integers are accepted, for detectors without class names."""


class Settings(BaseModel):
    """Immutable settings. An unknown key raises an error that suggests the closest known key."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}{suggest_name(str(key), cls.model_fields)}")
        return data


def parse_settings(schema: type[Schema], data: Any, location: Path | str) -> Schema:
    """Return `data` as a `schema`, or raise a `UsageError` with one line per invalid key."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        lines = (
            (str(location), ".".join(map(str, detail["loc"])), detail["msg"])
            for detail in error.errors()
        )
        message = "\n".join(": ".join(filter(None, line)) for line in lines)
        message = re.sub(r"a valid dictionary( or instance of \w+)?", "keys and values", message)
        raise UsageError(message.replace("Value error, ", "")) from None
