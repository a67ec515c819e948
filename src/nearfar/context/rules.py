"""Spatial rules: a sentence of target, relation and anchor, with optional thresholds."""

import re
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from nearfar.core.config import Settings
from nearfar.core.errors import suggest_name

Topology = Literal[
    "disjoint", "touch", "overlap", "equal", "within", "covered_by", "contains", "covers"
]
Fraction = Annotated[float, Field(ge=0, le=1)]
Factor = Annotated[float, Field(ge=0, le=1000)]


class RelationSpec(NamedTuple):
    """The predicates that a relation requires of the target, relative to the anchor."""

    direction: str | None = None
    topology: Topology | None = None
    depth: str | None = None


RELATIONS = {
    "above": RelationSpec("above"),
    "under": RelationSpec("under"),
    "left of": RelationSpec("left"),
    "right of": RelationSpec("right"),
    "beside": RelationSpec("beside"),
    "on": RelationSpec("on"),
    "near": RelationSpec("near"),
    "with": RelationSpec(topology="contains"),
    "apart from": RelationSpec(topology="disjoint"),
    "touches": RelationSpec(topology="touch"),
    "overlaps": RelationSpec(topology="overlap"),
    "equals": RelationSpec(topology="equal"),
    "within": RelationSpec(topology="within"),
    "covered by": RelationSpec(topology="covered_by"),
    "contains": RelationSpec(topology="contains"),
    "covers": RelationSpec(topology="covers"),
    "in front of": RelationSpec(depth="in_front_of"),
    "behind": RelationSpec(depth="behind"),
    "level with": RelationSpec(depth="same_depth"),
}
# Suggestions for synonyms. By edit distance, the nearest relation to "inside" would be "beside".
_RELATION_SYNONYMS = {
    **dict.fromkeys(("below", "beneath", "underneath"), "under"),
    **dict.fromkeys(("in", "inside", "inside of"), "within"),
    **dict.fromkeys(("has", "holding", "wearing", "wears"), "with"),
    **{"over": "above", "next to": "beside", "riding": "on", "before": "in front of"},
}
_PHRASES = "|".join(sorted([*RELATIONS, "without"], key=len, reverse=True))
# The first alternative skips a quoted name, which may contain a relation's words.
_RELATION_PATTERN = re.compile(rf'"[^"]*"|(?<= )(not )?({_PHRASES})(?= )', re.IGNORECASE)


class Sentence(NamedTuple):
    target: str
    relation: str
    anchor: str
    negated: bool = False

    def __str__(self) -> str:
        relation = f"not {self.relation}" if self.negated else self.relation
        relation = "without" if relation == "not with" else relation
        return f"{_quote_name(self.target)} {relation} {_quote_name(self.anchor)}"


@lru_cache(16384)
def parse_sentence(text: str) -> Sentence:
    """Parse a rule's sentence, or raise `ValueError`.

    >>> parse_sentence("rider without helmet")
    Sentence(target='rider', relation='with', anchor='helmet', negated=True)
    """
    text = " ".join(text.split())
    matches = [match for match in _RELATION_PATTERN.finditer(text) if match[2]]
    if not matches:
        between = " ".join(text.lower().split()[1:-1])
        synonyms = [name for w, name in _RELATION_SYNONYMS.items() if f" {w} " in f" {between} "]
        between = synonyms[0] if synonyms else between
        raise ValueError(
            "a rule is a target, a relation and an anchor, such as 'stair under door', and this "
            f"one has no relation{suggest_name(between, [*RELATIONS, 'without'])}"
        )
    if len(matches) > 1:
        raise ValueError(
            f"both {matches[0][2]!r} and {matches[1][2]!r} are relations: write one rule each, or "
            "put the class name that contains one in double quotes"
        )
    [match] = matches
    target, anchor = (_unquote_name(part) for part in (text[: match.start()], text[match.end() :]))
    if not target or not anchor:
        raise ValueError(f"{match[2]!r} needs a class on either side")
    relation = match[2].lower()
    if relation == "without":
        return Sentence(target, "with", anchor, not match[1])
    return Sentence(target, relation, anchor, bool(match[1]))


class Extent(Settings):
    """A side of the search area, as a weighted sum of the anchor's and the target's."""

    anchor: Factor = 0
    target: Factor = 0

    @model_validator(mode="before")
    @classmethod
    def _reject_scalar(cls, data: Any) -> Any:
        if isinstance(data, str | int | float):
            raise ValueError("expected a factor per side, such as {anchor: 0.2, target: 1}")
        return data


class Support(Settings):
    """How often a rule held in the annotations that it was fitted on."""

    pairs: int = Field(ge=0)
    targets: Fraction
    """The fraction of targets that had a matching anchor."""
    anchors: Fraction
    """The fraction of anchors that had a matching target."""


class Rule(Settings):
    """One rule of a context config. A string is accepted as a rule with default settings.

    >>> Rule.model_validate("handle within door").sentence.anchor
    'door'
    """

    rule: str = Field(max_length=1000)
    name: str | None = None
    topology: Topology | None = None
    overlap: Fraction | None = None
    search_height: Extent | None = None
    search_width: Extent | None = None
    size: tuple[Factor, Factor] | None = None
    """The minimum and maximum of the square root of the target's area over the anchor's."""
    subset: Literal["reasonable", "heavy"] | None = None
    """The visibility subset of the annotations on which a missing `overlap` is fitted."""
    boost: Annotated[float, Field(ge=1, le=1000)] | None = None
    links: Literal["best", "one_to_one", "all", "none"] | None = None
    makes: str | None = Field(None, min_length=1)
    support: Support | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_string(cls, data: Any) -> Any:
        return {"rule": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        sentence = self.sentence
        meaning = RELATIONS[sentence.relation]
        if self.topology and meaning.topology and not meaning.direction:
            raise ValueError(f"{sentence.relation!r} is a topology already: remove topology")
        if self.size and self.size[0] > self.size[1]:
            raise ValueError(f"size must be [min, max] with min <= max, got {list(self.size)}")
        if self.boost and (sentence.negated or meaning.depth):
            raise ValueError("a negation or a depth relation changes no score: remove boost")
        return self

    @property
    def sentence(self) -> Sentence:
        return parse_sentence(self.rule)

    @property
    def meaning(self) -> RelationSpec:
        meaning = RELATIONS[self.sentence.relation]
        return meaning._replace(topology=self.topology) if self.topology else meaning

    @property
    def title(self) -> str:
        """The rule's name in links and reasons."""
        return self.name or self.rule

    @property
    def is_spatial(self) -> bool:
        """Whether the rule predicts a target's position: it has no negation or depth relation."""
        return not self.sentence.negated and not self.meaning.depth


def _unquote_name(name: str) -> str:
    name = name.strip()
    return name[1:-1] if len(name) > 1 and name[0] == name[-1] == '"' else name


def _quote_name(name: str) -> str:
    has_keyword = re.search(rf"(^| )(not|{_PHRASES})( |$)", name, re.IGNORECASE)
    is_unambiguous = name == name.strip() and not has_keyword
    return name if is_unambiguous else f'"{name}"'
