"""Reading YAML files, with limits on size and nesting and errors that name the line."""

from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from nearfar.core.errors import InputError, UsageError
from nearfar.formats.text import MB, build_encoding_error, read_bytes

MAX_YAML_BYTES = 4 * MB
MAX_YAML_NESTING = 50
_MAX_SCALAR_LENGTH = 100_000
_NESTING_ERROR = f"it is nested over {MAX_YAML_NESTING} deep"


def read_yaml(path: Path, *, last_key_wins: bool = False) -> dict[str, Any]:
    """Read a YAML mapping. A duplicate key raises `UsageError`, unless `last_key_wins`."""
    try:
        loader = _DepthLimitedLoader(read_bytes(path, MAX_YAML_BYTES))
        if root := loader.get_single_node():
            _validate_nodes(root, last_key_wins)
        content = root and loader.construct_document(root)
    except InputError as error:
        raise UsageError(str(error)) from None
    except (yaml.YAMLError, ValueError, AttributeError, LookupError) as error:
        raise UsageError(_format_error(path, error)) from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold keys and values")
    return content


class _DepthLimitedLoader(yaml.CSafeLoader):
    """libyaml would overflow the stack on deep nesting. It calls these hooks for each node."""

    _depth = 0

    def descend_resolver(self, parent: Any, index: Any) -> None:
        self._depth += 1
        if self._depth > MAX_YAML_NESTING:
            raise ValueError(_NESTING_ERROR)

    def ascend_resolver(self) -> None:
        self._depth -= 1


def _validate_nodes(root: yaml.Node, last_key_wins: bool) -> None:
    """Bound the expanded size: a few aliases can expand to gigabytes, or form a cycle."""

    @cache
    def measure_length(node: yaml.Node, depth: int) -> int:
        if depth > MAX_YAML_NESTING:
            raise ValueError(_NESTING_ERROR)
        if isinstance(node, yaml.ScalarNode):
            if len(node.value) > _MAX_SCALAR_LENGTH:
                raise ValueError(f"a value has over {_MAX_SCALAR_LENGTH:,} characters")
            return len(node.value) + 1
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in children for child in pair]
            if not last_key_wins:
                _reject_duplicates([k for k in children[::2] if isinstance(k, yaml.ScalarNode)])
        return 1 + sum(measure_length(child, depth + 1) for child in children)

    if measure_length(root, 1) > MAX_YAML_BYTES:
        raise ValueError(f"its aliases stand for more than {MAX_YAML_BYTES // MB} MB")


def _reject_duplicates(keys: list[yaml.ScalarNode]) -> None:
    counts = Counter(key.value for key in keys if key.value != "<<")
    for key in reversed(keys):
        if counts[key.value] > 1:
            problem = f"the key {key.value!r} stands twice: join the two"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)


def _format_error(path: Path, error: Exception) -> str:
    if isinstance(error, yaml.reader.ReaderError) and "UTF-8" in error.reason:
        return str(build_encoding_error(path))
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        cause = ", ".join(filter(None, (error.context, error.problem)))
        if "cannot start any token" in cause:
            cause += ": indent with spaces, not tabs, and quote text that starts with a sign"
        return f"{path} is not valid YAML: line {mark.line + 1}, column {mark.column + 1}: {cause}"
    return f"{path} cannot be read as YAML: {str(error).splitlines()[0]}"
