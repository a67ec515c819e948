import numpy as np
import pytest
from helpers.context_scenes import build_context, build_scene, get_links

import nearfar
from nearfar import InputError, Tolerance
from nearfar.context.rules import RELATIONS

ANCHOR = [100, 100, 200, 300]
DOOR = ("door", ANCHOR, 1.0)


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ([120, 120, 150, 150], "above,left of,on,near,overlaps,within"),
        ([100, 250, 140, 280], "under,left of,on,near,overlaps,within,covered by"),
        ([50, 50, 250, 350], "near,with,overlaps,contains"),
        ([100, 50, 200, 350], "near,with,overlaps,contains,covers"),
        ([100, 300, 200, 340], "under,near,touches"),
        ([100, 60, 200, 100], "above,on,near,touches"),
        ([220, 150, 260, 250], "right of,beside,near,apart from"),
        ([500, 400, 520, 420], "apart from"),
        (ANCHOR, "on,near,with,overlaps,equals,within,covered by,contains,covers"),
    ],
)
def test_relations_hold_for_example_boxes(box, expected):
    planar = [name for name, meaning in RELATIONS.items() if not meaning.depth]
    scene = build_context(*(f"a {name} b" for name in planar)).refine(
        build_scene(("a", box), ("b", ANCHOR))
    )
    assert {rule[2:-2] for rule, *_ in get_links(scene)} == set(expected.split(","))


def test_rule_matcher_matches_reference_loop():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 200, (40, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 150, (40, 2))]).tolist()
    labels = rng.choice([*"abc"], 40).tolist()
    pairs = [(first, other) for first in "abc" for other in "abcd"]
    rules = [{"rule": f"{a} overlaps {b}", "overlap": 0.3, "links": "all"} for a, b in pairs]
    expected = set()
    for i, (t, target) in enumerate(zip(boxes, labels, strict=True)):
        for j, (a, anchor) in enumerate(zip(boxes, labels, strict=True)):
            extents = [max(0, min(t[k + 2], a[k + 2]) - max(t[k], a[k])) for k in (0, 1)]
            if i != j and extents[0] * extents[1] >= 0.3 * (a[2] - a[0]) * (a[3] - a[1]):
                expected.add((f"{target} overlaps {anchor}", i, j))
    scene = build_context(*rules).refine(build_scene(*zip(labels, boxes, strict=True)))
    assert len(expected) > 100
    assert set(get_links(scene)) == expected


def test_promotion_raises_only_best_matching_candidate():
    knobs = [([180, 190, 190, 205], 0.2), ([110, 190, 120, 205], 0.1), ([400, 190, 410, 205], 0.3)]
    scene = build_scene(DOOR, *(("Knob", *knob) for knob in knobs))
    objects = nearfar.load_context("storefront").refine(scene).to_dict()["objects"]
    assert [entry["score"] for entry in objects] == [1, 0.5, 0.1, 0.3]
    assert [entry["detector_score"] for entry in objects] == [1, 0.2, 0.1, 0.3]
    assert [entry["reasons"] for entry in objects][:3] == [
        [],
        ["raised: knob within door (door at 1.00)"],
        [],
    ]


@pytest.mark.parametrize(
    ("stair", "score"),
    [
        ([90, 250, 210, 340], 0.5),
        ([90, 300, 210, 340], 3 / 7),
        ([90, 330, 210, 370], 0.2),
        ([90, 60, 210, 150], 0.2),
    ],
)
def test_search_area_limits_stair_promotion_to_door_bottom(stair, score):
    scene = nearfar.load_context("storefront").refine(build_scene(DOOR, ("stair", stair, 0.2)))
    assert scene.scores[1] == pytest.approx(score, abs=1e-6)


def test_promotion_skips_low_anchor_score_nan_score_and_excluded_class():
    knob = [180, 190, 190, 205]
    rule = "knob within door"
    for context, scene in [
        (build_context(rule), build_scene(("door", ANCHOR, 0.25), ("knob", knob, 0.2))),
        (build_context(rule), build_scene(DOOR, ("knob", knob, np.nan))),
        (build_context(rule, leave_alone=["knob"]), build_scene(DOOR, ("knob", knob, 0.2))),
        (build_context(rule, scores="keep"), build_scene(DOOR, ("knob", knob, 0.2))),
    ]:
        refined = context.refine(scene)
        np.testing.assert_array_equal(refined.scores, scene.scores)
        assert get_links(refined) == [(rule, 1, 0)]


def test_link_selects_tightest_anchor_and_uses_ids():
    objects = [("door", [0, 0, 600, 480]), ("handle", [180, 190, 190, 205]), ("door", ANCHOR)]
    scene = build_scene(*objects, ids=["wall", 7, "left"])
    assert get_links(build_context("handle within door").refine(scene)) == [
        ("handle within door", 7, "left")
    ]


def test_one_to_one_derives_one_object_per_anchor():
    scene = build_scene(
        ("person", [150, 100, 210, 270]),
        ("person", [110, 100, 170, 270], 0.8),
        ("bicycle", [70, 180, 210, 280], 0.7),
    )
    rule = {"rule": "person on bicycle", "makes": "cyclist", "boost": 1}
    assert len(build_context(rule).refine(scene)) == 5
    derived = build_context(rule | {"links": "one_to_one"}).refine(scene).to_dict()["objects"][3:]
    assert [(entry["id"], entry["label"], entry["box"], entry["parts"]) for entry in derived] == [
        (3, "cyclist", [70, 100, 210, 280], [1, 2])
    ]
    assert derived[0]["score"] == 0.7


RIDERS = ("rider without helmet", {"rule": "person on motorcycle", "makes": "rider"})


def test_negation_links_only_rider_without_helmet():
    scene = build_scene(
        ("person", [50, 100, 110, 260]),
        ("motorcycle", [20, 180, 150, 290]),
        ("helmet", [65, 90, 95, 120]),
        ("person", [250, 100, 310, 260]),
        ("motorcycle", [220, 180, 350, 290]),
        ("person", [500, 100, 560, 290]),
    )
    context = build_context(*RIDERS)
    refined = context.refine(scene)
    assert [link for link in get_links(refined) if link[2] is None] == [(RIDERS[0], 7, None)]
    assert refined.objects[7].parts == [3, 4]
    assert get_links(context.refine(refined)) == get_links(refined)


def test_negation_ignores_helmet_of_another_person():
    scene = build_scene(
        ("person", [250, 100, 310, 260]),
        ("motorcycle", [220, 180, 350, 290]),
        ("person", [280, 105, 340, 400]),
        ("helmet", [295, 105, 325, 135]),
        ("helmet", [222, 200, 245, 225]),
    )
    assert (RIDERS[0], 5, None) in get_links(build_context(*RIDERS).refine(scene))


def test_depth_predicates_follow_the_order():
    car, far, near = [200, 170, 420, 320], [300, 180, 315, 220], [330, 100, 450, 470]
    scene = build_scene(("car", car), ("person", far), ("person", near))
    context = build_context("person in front of car", "person not in front of car")
    expected = [("person in front of car", 2, 0), ("person not in front of car", 1, None)]
    assert get_links(context.refine(scene)) == expected
    reversed_order = scene.ordered([10, 5, 11], Tolerance(2.5, "m"))
    assert [link[1] for link in get_links(context.refine(reversed_order))] == [1, 2]


def test_derived_object_inherits_target_depth():
    scene = build_scene(("person", [110, 100, 170, 270]), ("bicycle", [70, 180, 210, 280]), DOOR)
    scene = scene.ordered([5, 6, 20], Tolerance(2.5, "m"))
    rules = ({"rule": "person on bicycle", "makes": "cyclist"}, "cyclist in front of door")
    refined = build_context(*rules).refine(scene)
    assert refined.labels.tolist() == ["person", "cyclist", "bicycle", "door"]
    assert ("cyclist in front of door", 3, 2) in get_links(refined)


def test_links_are_computed_after_thresholding():
    scene = build_scene(("rider", ANCHOR), ("helmet", [130, 100, 170, 140], 0.1))
    context = build_context("rider without helmet")
    assert get_links(context.refine(scene)) == []
    assert get_links(context.refine(scene, threshold=0.5)) == [("rider without helmet", 0, None)]


def test_stuff_rules_use_mask_and_are_skipped_without_it():
    road = np.zeros((48, 64), dtype=bool)
    road[24:, :32] = True
    scene = build_scene(("person", ANCHOR, 0.2), ("person", [400, 100, 500, 300], 0.2))
    refined = nearfar.load_context("citypersons").refine(scene, stuff={"road": road})
    assert refined.scores.round(3).tolist() == [0.333, 0.2]
    assert refined.extras["links"] == [
        {"rule": "road under pedestrian", "target": None, "anchor": 0, "stuff": "road"}
    ]
    context = build_context("person not on road", stuff={"road": 7})
    assert get_links(context.refine(scene, stuff={"road": road})) == [
        ("person not on road", 1, None)
    ]
    assert get_links(context.refine(scene)) == []


def test_refine_accepts_empty_scene_and_rejects_oversized_scene():
    context = build_context(*RIDERS, "person behind car")
    assert context.refine(build_scene()).to_dict()["links"] == []
    with pytest.raises(InputError, match="up to 3,000"):
        context.refine(build_scene(*[DOOR] * 3001))


def test_promotion_tie_break_is_invariant_to_input_order():
    objects = [("door", [0, 0, 99, 99]), *(("knob", [x, 40, x + 9, 49], 0.2) for x in (10, 80))]
    context = build_context("knob within door")
    forward, backward = (
        context.refine(build_scene(*entry)).scores for entry in (objects, objects[::-1])
    )
    assert forward.tolist() == backward[::-1].tolist() and forward[1] != forward[2]
