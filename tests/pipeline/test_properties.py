"""Property tests on seeded random scenes."""

import tempfile
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from helpers.datasets import make_coco, write_file
from hypothesis import given, settings
from hypothesis import strategies as st

import nearfar
from nearfar import Scene, Tolerance
from nearfar.context.config import parse_config, read_config
from nearfar.context.rules import RELATIONS, Sentence
from nearfar.core.annotations import Annotations, Dataset
from nearfar.core.relations import Relation
from nearfar.formats.datasets import citypersons, read_dataset
from nearfar.formats.detections.reader import Detections, read_detections
from nearfar.formats.detections.writers import write_detections
from nearfar.pipeline.api import Context

SIZE = {"width": 200, "height": 100}
CLASSES = {1: "person", 3: "car"}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)
tolerances = st.sampled_from(["0m", "2.5m", "10%", "1.5"]).map(Tolerance.parse)


@st.composite
def scene_strategy(draw, min_size=0):
    """Draw unique boxes on a coarse grid, so that ties and shared edges are common."""
    corner, side = st.integers(0, 9), st.integers(1, 9)
    grid_box = st.tuples(corner, corner, side, side)
    grid_boxes = draw(st.lists(grid_box, min_size=min_size, max_size=12, unique=True))
    boxes = [[10.25 * x, 5.5 * y, 10.25 * (x + w), 5.5 * (y + h)] for x, y, w, h in grid_boxes]

    def draw_column(values):
        return draw(st.lists(st.sampled_from(values), min_size=len(boxes), max_size=len(boxes)))

    labels, scores = draw_column([*CLASSES.values()]), draw_column([0.125, 0.5, 0.75, 1.0])
    depth = np.array(draw_column([2.0, 2.2, 4.5, 7.0, 7.25, 60.0]))
    return Scene.of(boxes, labels, scores, source="1.jpg", focal_px=700.0, depth_m=depth, **SIZE)


def order_by_depth(scene, tolerance):
    return scene.ordered(scene.depth_m, tolerance, depth_m=scene.depth_m)


@seeded
@given(scene_strategy(), tolerances)
def test_relations_are_antisymmetric_and_agree_with_ranks_and_layers(scene, tolerance):
    scene = order_by_depth(scene, tolerance)
    for subject, other in permutations(scene.objects, 2):
        forward, backward = (
            scene.relation(subject.id, other.id),
            scene.relation(other.id, subject.id),
        )
        assert Relation[forward.relation] == -Relation[backward.relation]
        assert 0 <= forward.confidence == backward.confidence <= 1
        if forward.relation == "in_front_of":
            assert subject.rank < other.rank and subject.layer < other.layer


@seeded
@given(scene_strategy(), st.randoms(use_true_random=False))
def test_refine_and_order_are_permutation_invariant(scene, rng):
    rules = [
        {"rule": "person on car", "links": "one_to_one"},
        "person within car",
        "car under person",
        "car without person",
        "person in front of car",
    ]
    context = Context(parse_config({"rules": rules}, "rules"))

    def run_pipeline(unrefined):
        refined = context.refine(unrefined)
        links = tuple(sorted(refined.links, key=str))
        return nearfar.order(replace(refined, links=links)).to_dict()

    shuffled = np.array(rng.sample(range(len(scene)), len(scene)), dtype=int)
    assert run_pipeline(scene.select(shuffled)) == run_pipeline(scene)


def write_and_read(scene, name, format_name):
    with tempfile.TemporaryDirectory() as directory:
        dataset = write_file(Path(directory, "set.json"), make_coco([]))
        ids = dict(enumerate(CLASSES.values())) if format_name == "yolo" else CLASSES
        like = Detections(iter(()), format_name, [Path(directory, "input")], ids)
        write_detections([scene], Path(directory, name), like)
        (loaded,) = read_detections(Path(directory, name), dataset)
    return loaded


@seeded
@pytest.mark.parametrize("name", ["out.jsonl", "out.json"])
@given(
    scene=scene_strategy(),
    tolerance=tolerances,
    note=st.sampled_from(["é\n\u2028", '"\\']),
    ids=st.booleans(),
)
def test_scene_json_round_trip(name, scene, tolerance, note, ids):
    scene = replace(order_by_depth(scene, tolerance), extras={"note": note})
    if ids:
        scene = replace(
            scene, ids=np.array([f"{note}{object_id}" for object_id in scene.ids], dtype=object)
        )
    assert write_and_read(scene, name, "scene list").to_dict() == scene.to_dict()


@seeded
@pytest.mark.parametrize(
    ("format_name", "name", "has_depth"),
    [("coco", "out.json", True), ("kitti", "1.txt", True), ("yolo", "1.txt", False)],
)
@given(scene=scene_strategy(min_size=1), tolerance=tolerances)
def test_result_formats_round_trip(format_name, name, has_depth, scene, tolerance):
    scene = replace(order_by_depth(scene, tolerance), extras={"image_id": 1})
    loaded = write_and_read(scene, name, format_name)
    np.testing.assert_allclose(loaded.boxes, scene.boxes, atol=1e-3)
    assert (loaded.labels == scene.labels).all() and (loaded.scores == scene.scores).all()
    assert not has_depth or (loaded.depth_m == scene.depth_m).all()


@seeded
@given(scene_strategy(), scene_strategy())
def test_citypersons_round_trip(scene, crowds):
    labels = Annotations(scene=scene, ignored=crowds, visibility=scene.scores, image_id=1)
    dataset = Dataset(path=Path(), format="", images=[labels], classes=(), class_ids=CLASSES)
    with tempfile.TemporaryDirectory() as directory:
        file = write_file(Path(directory, "set.json"), citypersons.to_json(dataset))
        (loaded,) = read_dataset(file).images
    assert (loaded.visibility == scene.scores).all()
    for actual, original in ((loaded.scene, scene), (loaded.ignored, crowds)):
        assert (actual.boxes == original.boxes).all() and (actual.labels == original.labels).all()


@seeded
@given(st.data())
def test_config_round_trip_with_any_class_names(data):
    words = st.sampled_from(
        ["on", "no", "not", "with", "1.5", "#", "a:", "é", "車", "*x", "[", "🚗"]
    )
    names = st.lists(words, min_size=1, max_size=3).map(" ".join)
    sentence = st.builds(Sentence, names, st.sampled_from([*RELATIONS]), names, st.booleans())
    sentences = data.draw(st.lists(sentence, max_size=4))
    content = {"rules": [*map(str, sentences)], "leave_alone": data.draw(st.lists(names))}
    config = parse_config(content, "rules")
    with tempfile.TemporaryDirectory() as directory:
        loaded = read_config(write_file(Path(directory, "context.yaml"), config.to_yaml()))
    assert [rule.sentence for rule in loaded.rules] == sentences
    assert loaded.model_dump() == config.model_dump()
