"""The config of all three context stages. It is pure data: nothing in it is executed."""

from collections.abc import Collection, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, PrivateAttr, model_validator

from nearfar.context.rules import Rule
from nearfar.context.semantic import SemanticFusion
from nearfar.core.class_names import normalize_label
from nearfar.core.config import Names, Settings, parse_settings, to_list
from nearfar.core.errors import UsageError, suggest_name
from nearfar.core.local_context import LocalContext
from nearfar.formats.text import disable_gc
from nearfar.formats.yaml_files import read_yaml

FORMAT = 1
CONFIG = "context.yaml"
"""The config's file name in the directory of a fitted context."""
PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.yaml"))}
MAX_RULES = 10_000


class ContextConfig(Settings):
    """A stage whose section is missing is disabled.

    >>> read_config("storefront").rules[0].sentence
    Sentence(target='knob', relation='within', anchor='door', negated=False)
    """

    format: int = FORMAT
    preset: str | None = None
    classes: dict[str, Names] = {}  # noqa: RUF012
    """Maps a name in a rule to the user's classes."""
    stuff: dict[str, Annotated[tuple[int, ...], BeforeValidator(to_list)]] = {}  # noqa: RUF012
    """The names that are masks rather than boxes, each with its values in a label image."""
    local: LocalContext | None = None
    semantic: SemanticFusion | None = None
    rules: tuple[Rule, ...] = ()
    scores: Literal["rules", "rescorer", "keep"] = "rules"
    """The rescoring method."""
    leave_alone: Names = ()
    """Classes whose scores are never changed."""
    mine: bool = True
    """Whether fitting adds rules mined from the annotations."""

    _origin: str = PrivateAttr("the context config")
    _preset_rule_count: int = PrivateAttr(0)
    _user_classes: frozenset[str] = PrivateAttr(frozenset())

    @model_validator(mode="after")
    def _validate_stuff(self) -> Self:
        stuff = {normalize_label(name) for name in self.stuff}
        for name, members in self.classes.items():
            if normalize_label(name) not in stuff and stuff & {*map(normalize_label, members)}:
                raise ValueError(
                    f"classes: {name!r} cannot map to stuff: put it under the key 'stuff', with "
                    "all of its values"
                )
        for number, rule in enumerate(self.rules if stuff else (), 1):
            target, _, anchor, _ = rule.sentence
            stuff_count = sum(normalize_label(name) in stuff for name in (target, anchor))
            boxes_only = rule.search_height or rule.search_width or rule.size or rule.makes
            if stuff_count == 2 or (stuff_count and (boxes_only or rule.meaning.depth)):
                cause = "stuff is related to an object by direction, topology and overlap alone"
            elif rule.sentence.negated and normalize_label(target) in stuff:
                cause = "a negated rule's target cannot be stuff"
            else:
                continue
            raise ValueError(f"{_format_location(number, rule.rule)}: {cause}")
        return self

    @property
    def origin(self) -> str:
        return self._origin

    def get_members(self, name: str) -> tuple[str, ...]:
        """Return the classes that `name` in a rule maps to."""
        return self.classes.get(name, (name,))

    def for_classes(self, classes: Iterable[str]) -> tuple[Self, list[Rule]]:
        """Return the config restricted to `classes`, and the rules that need other classes.

        Raises:
            UsageError: If such a rule is neither a preset's nor fitted, or if no rule remains.
        """
        valid_names = [*classes, *self.stuff, *(rule.makes for rule in self.rules if rule.makes)]
        known = {normalize_label(name) for name in valid_names}
        is_fitted = self.scores == "rescorer" or any(rule.support for rule in self.rules)
        references = {f"classes.{name}": self.classes[name] for name in sorted(self._user_classes)}
        references["local.classes"] = tuple(
            name
            for name in (self.local.classes if self.local else ())
            if known.isdisjoint(map(normalize_label, self.get_members(name)))
        )
        references["leave_alone"] = self.leave_alone
        for key, names in () if is_fitted else references.items():
            for name in names:
                if normalize_label(name) not in known:
                    raise UsageError(self._format_unknown_class(key, name, valid_names))
        kept, unused = [], []
        for index, rule in enumerate(self.rules):
            if self._find_unknown_name(rule, known) is None:
                kept.append(rule)
            elif index < self._preset_rule_count or rule.support:
                unused.append(index)
            else:
                raise UsageError(self._format_rule_error(index, valid_names))
        if unused and not kept:
            raise UsageError(
                f"{self._format_rule_error(unused[0], valid_names)} No rule fits these classes: "
                "map the rules' names onto yours under the key 'classes' in a config"
            )
        config = self.model_copy(update={"rules": tuple(kept)})
        config._preset_rule_count -= sum(index < self._preset_rule_count for index in unused)
        return config, [self.rules[index] for index in unused]

    def find_unmapped(self, labels: Iterable[str]) -> list[str]:
        """Return the names in the rules that map to none of `labels`."""
        derived = (rule.makes for rule in self.rules)
        known = set(map(normalize_label, (*labels, *self.stuff, *derived)))
        return [name for name in _list_names(self.rules) if not self._is_known(name, known)]

    def to_yaml(self) -> str:
        """Serialize with the preset expanded, so that later versions read the same config."""
        data = self.model_dump(mode="json", exclude_defaults=True, exclude={"preset"})
        # Written even if empty, since the whole file would otherwise be in flow style.
        rules = data.pop("rules", [])
        data["rules"] = [rule if len(rule) > 1 else rule["rule"] for rule in rules]
        return yaml.dump(
            {"format": FORMAT, "scores": self.scores} | data,
            Dumper=yaml.CSafeDumper,
            sort_keys=False,
            allow_unicode=True,
            default_flow_style=None,
            width=100,
        )

    def _is_known(self, name: str, known: Collection[str]) -> bool:
        return any(normalize_label(member) in known for member in self.get_members(name))

    def _find_unknown_name(self, rule: Rule, known: Collection[str]) -> str | None:
        return next((name for name in _list_names([rule]) if not self._is_known(name, known)), None)

    def _format_rule_error(self, index: int, valid_names: list[str]) -> str:
        rule, is_user_rule = self.rules[index], index >= self._preset_rule_count
        name = self._find_unknown_name(rule, {normalize_label(name) for name in valid_names})
        location = _format_location(index + 1 - is_user_rule * self._preset_rule_count, rule.rule)
        return self._format_unknown_class(location, str(name), valid_names)

    def _format_unknown_class(self, location: str, name: str, valid_names: list[str]) -> str:
        return f"{self.origin}: {location}: unknown class {name!r}{suggest_name(name, valid_names)}"


@disable_gc()
def read_config(file_or_preset: str | PathLike[str] | Mapping[str, Any]) -> ContextConfig:
    """Read a YAML file, a fitted context's directory, a preset or a dict. `./coco` is a path."""
    if isinstance(file_or_preset, Mapping):
        return parse_config(dict(file_or_preset), "the context")
    if isinstance(file_or_preset, str) and file_or_preset in PRESETS:
        return parse_config({"preset": file_or_preset}, f"the preset {file_or_preset}")
    path = get_config_path(file_or_preset)
    content = read_yaml(path)
    if isinstance(version := content.get("format"), int) and version > FORMAT:
        raise UsageError(
            f"{path} has context format {version}, and this nearfar reads up to {FORMAT}: "
            "upgrade nearfar"
        )
    return parse_config(content, str(path))


def get_config_path(file_or_directory: str | PathLike[str]) -> Path:
    path = Path(file_or_directory)
    if not path.exists():
        hint = suggest_name(path.name, PRESETS) if str(file_or_directory).isidentifier() else ""
        raise UsageError(f"{path} is not a file, directory or preset ({', '.join(PRESETS)}){hint}")
    if path.is_dir() and not (path / CONFIG).is_file():
        raise UsageError(f"{path} is not a fitted context: it has no {CONFIG}")
    return path / CONFIG if path.is_dir() else path


def parse_config(content: dict[str, Any], origin: str) -> ContextConfig:
    """Validate `content`, and merge in its preset. `origin` names the config in errors."""
    # A section whose lines are all commented out is empty. For a stage, null means disabled.
    content = {
        key: value
        for key, value in content.items()
        if value is not None or key not in ("rules", "classes", "stuff")
    }
    for stage in ("local", "semantic"):
        if isinstance(content.get(stage), bool):
            content[stage] = {} if content[stage] else None
    if rules := to_list(content.get("rules")):
        if len(rules) > MAX_RULES:
            raise UsageError(f"{origin} has more than the limit of {MAX_RULES:,} rules")
        content["rules"] = [
            parse_settings(Rule, rule, f"{origin}: {_format_location(number, rule)}")
            for number, rule in enumerate(rules, 1)
        ]
    config = user_config = parse_settings(ContextConfig, content, origin)
    if (preset := config.preset) is not None:
        if preset not in PRESETS:
            raise UsageError(f"{origin}: unknown preset {preset!r}{suggest_name(preset, PRESETS)}")
        base = read_yaml(PRESETS[preset])
        config = parse_settings(ContextConfig, _merge_configs(base, content), origin)
        config._preset_rule_count = len(base["rules"])
        _reject_unused_names(config, user_config, origin)
    config._origin, config._user_classes = origin, frozenset(user_config.classes)
    return _add_name_variants(config)


def _add_name_variants(config: ContextConfig) -> ContextConfig:
    """Key `classes` by each spelling in the rules. The user's entries override the preset's."""
    members = {normalize_label(name): value for name, value in config.classes.items()}
    keys = {name: normalize_label(name) for name in (*config.classes, *_list_names(config.rules))}
    classes = {name: members[key] for name, key in keys.items() if key in members}
    return config.model_copy(update={"classes": classes})


def _list_names(rules: Iterable[Rule]) -> list[str]:
    """Return the distinct targets and anchors of `rules`."""
    pairs = ((rule.sentence.target, rule.sentence.anchor) for rule in rules)
    return list(dict.fromkeys(name for pair in pairs for name in pair))


def _merge_configs(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Concatenate lists, merge dicts, and replace any other value."""
    merged = base | overrides
    for key, value in overrides.items():
        if key in base and isinstance(value, list | dict):
            merged[key] = base[key] + value if isinstance(value, list) else base[key] | value
    return merged


def _reject_unused_names(config: ContextConfig, user_config: ContextConfig, origin: str) -> None:
    """A misspelled key of `classes` would silently disable the preset's rule for that class."""
    used = _list_names(config.rules)
    normalized = {normalize_label(name) for name in used}
    for name in user_config.classes:
        if normalize_label(name) not in normalized:
            raise UsageError(f"{origin}: classes: no rule names {name!r}{suggest_name(name, used)}")


def _format_location(number: int, rule: Any) -> str:
    text = rule.get("rule") if isinstance(rule, dict) else rule
    return f"rule {number} ({text})" if isinstance(text, str) else f"rule {number}"
