import pytest

from nearfar import UsageError
from nearfar.context.config import PRESETS, read_config
from nearfar.context.rules import Sentence, parse_sentence
from nearfar.formats import citypersons_plus


@pytest.fixture
def read_text_config(tmp_path):
    def read_text_config(text):
        (tmp_path / "my.yaml").write_text(text, encoding="utf-8")
        return read_config(tmp_path / "my.yaml")

    return read_text_config


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        ("baseball glove within person", ("baseball glove", "within", "person", False)),
        ("Person In Front Of car", ("Person", "in front of", "car", False)),
        ("cup\xa0on  dining table", ("cup", "on", "dining table", False)),
        ("handle not within door", ("handle", "within", "door", True)),
        ('"rider with bicycle" on road', ("rider with bicycle", "on", "road", False)),
        ("onion level with wagon", ("onion", "level with", "wagon", False)),
    ],
)
def test_sentence_round_trip(text, sentence):
    assert parse_sentence(text) == sentence == parse_sentence(str(Sentence(*sentence)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rules: [a on b, {rule: c on d, overlpa: 1}]", r"rule 2 \(c on d\).*'overlap'"),
        ("rules: [knob withn door]", r"rule 1 \(knob withn door\).*'within'"),
        ("rules: [rider with bicycle on road]", "double quotes"),
        ("rules: [{rule: a on b, overlap: 20}]", "overlap: Input should be less"),
        ("rules: [{rule: a behind b, boost: 2}]", "changes no score"),
        ("rules: [knob inside door]", "did you mean 'within'"),
        ("rules: [{rule: a under b, search_width: 2 * w}]", "such as {anchor: 0.2"),
        ("rules: [a on b]\nrules: [c on d]", "line 2, column 1: the key 'rules' stands twice"),
        ("rules:\n\t- a on b", "line 2.*spaces, not tabs"),
        ("format: 2024-13-45", "month"),
        ("stuff: {road: 7}\nclasses: {ground: road}", "under the key 'stuff'"),
        ("rule: []", "did you mean 'rules'"),
        ("local: {enlrge: 0.1}", "did you mean 'enlarge'"),
        ("preset: storefrnt", "did you mean 'storefront'"),
        ("preset: storefront\nclasses: {nob: handle}", "did you mean 'knob'"),
        ("stuff: {road: 7}\nrules: [car behind road]", "stuff is related"),
        ("format: 2\nnovelty: 1", "upgrade nearfar"),
        ("rules: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_read_config_error_names_file_and_cause(read_text_config, text, message):
    with pytest.raises(UsageError, match=f"(?s)my.yaml.*{message}"):
        read_text_config(text)


def test_for_classes_error_names_file_rule_and_closest_class(read_text_config):
    config = read_text_config("preset: storefront\nrules: [handel within door]")
    with pytest.raises(UsageError, match=r"my.yaml: rule 1 \(handel within door\).*'handle'"):
        config.for_classes(["door", "handle"])


def test_for_classes_drops_only_preset_rules_without_classes(read_text_config):
    config = read_text_config(
        "preset: storefront\nclasses: {knob: handle}\nsemantic:\nlocal: {enlarge: 0.3}"
    )
    assert (config.semantic, config.local.standard, config.local.enlarge) == (None, "sod", 0.3)
    kept, unused = config.for_classes(["Door", "handle"])
    assert [rule.rule for rule in kept.rules] == ["knob within door"]
    assert {rule.rule for rule in unused} == {"stair under door"}
    with pytest.raises(UsageError, match=r"No rule fits.* under the key 'classes'"):
        read_config("storefront").for_classes(["cat"])


def test_read_config_accepts_short_forms(read_text_config):
    config = read_text_config(
        "local: true\nsemantic: false\nleave_alone: 3\nrules: a on b\nclasses: {a: 0}"
    )
    assert (config.local.standard, config.semantic, config.leave_alone) == ("sod", None, ("3",))
    assert (config.rules[0].rule, config.get_members("a")) == ("a on b", ("0",))


def test_class_mapping_ignores_case(read_text_config):
    config = read_text_config(
        "preset: citypersons\nclasses: {Vehicle: van}\nrules: [dog near VEHICLE]"
    )
    assert config.get_members("vehicle") == config.get_members("VEHICLE") == ("van",)


def test_local_classes_need_one_mapped_class(read_text_config):
    config = read_text_config("preset: citypersons\nlocal: {classes: [pedestrian]}")
    restricted, _ = config.for_classes(["pedestrian", "rider", "bicycle"])
    assert restricted.local.classes == ("pedestrian",)


def test_for_classes_rejects_misspelled_local_class(read_text_config):
    with pytest.raises(UsageError, match=r"my.yaml: local.classes: .*'handle'"):
        read_text_config("local: {classes: handel}").for_classes(["door", "handle"])


def test_citypersons_preset_fits_citypersons_plus():
    assert read_config("citypersons").for_classes(citypersons_plus.CLASSES)[1] == []


def test_to_yaml_without_rules_is_appendable(read_text_config):
    assert read_text_config(read_text_config("{}").to_yaml() + "leave_alone: [a]").leave_alone == (
        "a",
    )


def test_presets_match_paper_values():
    overlaps = {name: [rule.overlap for rule in read_config(name).rules] for name in PRESETS}
    assert overlaps == {
        "storefront": [None, 0.2, None],
        "citypersons": [0.48, 0.5, 0.68, 0.76, 0.2, 0.13],
        "coco": [0.73, 0.17, None, 0.1, 0.16, 0.83, None, 0.45, 0.85],
    }
    enlargements = [read_config(name).local.enlarge for name in ("storefront", "citypersons")]
    assert enlargements == [0.15, 0.1]


@pytest.mark.parametrize("name", PRESETS)
def test_to_yaml_round_trip(read_text_config, name):
    config = read_config(name)
    assert read_text_config(config.to_yaml()).model_dump() == config.model_dump() | {"preset": None}
