import json

import numpy as np
import pytest
from helpers.datasets import write_file, write_lines

from nearfar.core.errors import InputError
from nearfar.core.relations import Tolerance
from nearfar.core.scene import Scene
from nearfar.formats.detections.reader import read_detections
from nearfar.formats.detections.scenes import scene_from_dict, to_line

CAR = {"label": "car", "box": [-5, 2, 30, 400]}


def make_scene_dict(*objects, **keys):
    return {"source": "a.jpg", "width": 64, "height": 48, "objects": list(objects), **keys}


@pytest.mark.parametrize("seed", range(12))
def test_scene_json_round_trip(seed):
    rng, count = np.random.default_rng(seed), seed % 6
    corners, order = rng.uniform(0, 50, (count, 2)), rng.integers(1, 5, count) * 2.1
    scene = Scene.of(
        np.hstack([corners, corners + 9]),
        rng.choice(["car", "tür"], count).tolist(),
        rng.random(count),
        [f"n{row}" if row % 2 else 7 * row for row in range(count)],
        width=64,
        height=48,
        frame=seed,
        focal_px=50.5,
        time_s=0.5,
        extras={"camera": {"name": "left"}},
        track=np.arange(count).astype(object),
    ).ordered(
        order,
        Tolerance.parse(["2.5m", "10%", "1.5"][seed % 3]),
        order_std=rng.random(count) if seed % 2 else None,
        depth_m=order if seed % 4 else None,
    )
    assert to_line(scene_from_dict(json.loads(to_line(scene)))) == to_line(scene)


def test_scene_from_dict_discards_derived_keys():
    stale = {"rank": 9, "layer": 9, "lateral_m": 9, "colour": "red"}
    scene = scene_from_dict(
        make_scene_dict(CAR | stale, relations=[{"subject": 5}], weather="rain")
    )
    assert (scene.extras, scene.object_extras.tolist()) == (
        {"weather": "rain"},
        [{"colour": "red"}],
    )
    assert scene.objects[0].rank is None


def test_scene_from_dict_fills_missing_ids_without_collision():
    assert scene_from_dict(make_scene_dict(CAR, CAR | {"id": 0}, CAR)).ids.tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    "text",
    [
        "{0}\n{0}\n",
        "\ufeff\r\n{0}\r\n\r\n{0}",
        "{0}\r\r{0}\r",
        "[{0}, {0}]",
        "[\n{0},\n{0}\n]",
        json.dumps([make_scene_dict(CAR)] * 2, indent=2).replace("{", "{{").replace("}", "}}"),
    ],
)
@pytest.mark.parametrize("name", ["scenes.json", "scenes.txt"])
def test_read_detections_accepts_json_lines_or_list(tmp_path, text, name):
    detections = read_detections(
        write_file(tmp_path / name, text.format(json.dumps(make_scene_dict(CAR))))
    )
    assert [scene.boxes.tolist() for scene in detections] == [[CAR["box"]]] * 2


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_read_detections_accepts_single_scene(tmp_path, indent):
    (scene,) = read_detections(
        write_file(tmp_path / "a.json", json.dumps(make_scene_dict(CAR), indent=indent))
    )
    assert scene.source == "a.jpg"


@pytest.mark.parametrize(
    ("scene", "cause"),
    [
        (make_scene_dict(CAR | {"box": [0, 0, float("nan"), 9]}), "NaN"),
        (make_scene_dict(CAR | {"box": [0, 0, None, 9]}), "missing"),
        (make_scene_dict(CAR | {"box": [9, 0, 1, 9]}), "inverted"),
        (make_scene_dict(CAR | {"box": [0.1, 0.2, 0.5, 1.003]}), "fractions"),
        (make_scene_dict(CAR, {"label": "car"}), "a box of four numbers"),
        (make_scene_dict({"box": [0, 0, 9, 9]}), "needs a label"),
        (make_scene_dict(CAR | {"score": "high"}), "score must be"),
        (make_scene_dict(CAR | {"id": 1}, CAR | {"id": 1}), "two objects have the id 1"),
        (make_scene_dict(CAR, width=None), "image size is missing"),
        (make_scene_dict(CAR, width=0), "must be integers"),
        (make_scene_dict(CAR, focal_px=-3), "focal_px"),
        (make_scene_dict(CAR | {"order": 0}, same_depth="10%"), "must be positive"),
        (make_scene_dict(*[CAR] * 10_001), "limit is 10,000"),
        (make_scene_dict(CAR, deep=json.loads("[" * 300 + "]" * 300)), "nested"),
    ],
)
def test_invalid_scene_fails_only_its_line(tmp_path, scene, cause):
    first, error, last = read_detections(
        write_lines(tmp_path / "s.jsonl", [make_scene_dict(), scene, make_scene_dict()])
    )
    assert isinstance(first, Scene) and isinstance(last, Scene)
    assert isinstance(error, InputError)
    assert "s.jsonl, line 2 (a.jpg): " in str(error) and cause in str(error)


@pytest.mark.parametrize("line_index", range(3))
@pytest.mark.parametrize(
    "invalid_line", ['{"source": "a.jpg", "objects": [', "Loading model...", "[1]"]
)
def test_invalid_json_fails_only_its_line(tmp_path, line_index, invalid_line):
    lines = [json.dumps(dict(sorted(make_scene_dict(CAR).items())))] * 2
    lines.insert(line_index, invalid_line)
    detections = read_detections(write_file(tmp_path / "s.jsonl", "\n".join(lines)))
    assert [isinstance(item, InputError) for item in detections] == [
        index == line_index for index in range(3)
    ]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_invalid_encoding_fails_only_its_line(tmp_path, newline):
    line = json.dumps(make_scene_dict(CAR | {"label": "Åsa"}), ensure_ascii=False)
    (tmp_path / "s.jsonl").write_bytes(line.encode() + newline + line.encode("cp1252"))
    scene, error = read_detections(tmp_path / "s.jsonl")
    assert scene.labels.tolist() == ["Åsa"] and "line 2 is not UTF-8" in str(error)


def test_to_line_escapes_non_utf8_source():
    scene = Scene.of([], [], width=64, height=48, source="tür/caf\udce9.jpg")
    assert json.loads(to_line(scene))["source"] == "tür/caf\\xe9.jpg"


def test_scene_from_dict_parses_optional_keys_into_typed_fields():
    added = {"track": 4, "closing_speed_mps": 1.5, "detector_score": 0.25, "reasons": ["raised"]}
    link = {"rule": "car on road", "target": 0, "anchor": None, "stuff": "road", "note": 1}
    dropped = {"label": "bus", "score": 0.1, "box": [1, 2, 3, 4], "detector_score": 0.6}
    keys = {"time_s": 0.5, "cut": True, "links": [link], "dropped": [dropped | {"reasons": ["x"]}]}
    scene = scene_from_dict(make_scene_dict(CAR | added, **keys))
    assert {key: getattr(scene.objects[0], key) for key in added} == added
    assert (scene.time_s, scene.cut, scene.object_extras) == (0.5, True, None)
    assert (scene.links[0].stuff, scene.dropped[0].detector_score) == ("road", 0.6)
    assert scene.extras == {"links": [link]}
    assert keys.items() <= scene.to_dict().items()
    assert added.items() <= scene.to_dict()["objects"][0].items()


def test_scene_from_dict_keeps_optional_keys_of_other_types_as_extras():
    added = {"track": [1], "closing_speed_mps": "fast", "reasons": 3, "parts": {"wheel": 4}}
    keys = {"time_s": "noon", "cut": 0, "links": [7, {"target": [0]}], "dropped": "none"}
    scene = scene_from_dict(make_scene_dict(CAR | added, **keys)).above(0)
    assert (scene.time_s, scene.links, scene.objects[0].track) == (None, (), None)
    assert keys.items() <= scene.to_dict().items()
    assert added.items() <= scene.to_dict()["objects"][0].items()
