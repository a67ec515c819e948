from dataclasses import replace

import numpy as np
import pytest
from helpers.context_scenes import build_scene, generate_rooms

import nearfar
from nearfar import InputError, UsageError
from nearfar.context import mlp
from nearfar.context.config import parse_config
from nearfar.context.rescorer import ScoreCalibrator
from nearfar.core.annotations import Annotations
from nearfar.metrics.detection import score_detection
from nearfar.training.context_fit.cross_validation import FoldAps, Gain, compute_iou_targets
from nearfar.training.context_fit.fitting import fit_context, reject_edited_config


@pytest.fixture(scope="module")
def fitted():
    dataset, detections = generate_rooms(100)
    # Each door is detected twice, which no rule can correct.
    duplicated = [
        build_scene(
            *zip(item.labels, item.boxes, item.scores, strict=True),
            ("door", item.boxes[0] + 3, item.scores[0] - 0.01),
            source=item.source,
        )
        for item in detections
    ]
    return fit_context(dataset, duplicated)


@pytest.fixture
def context_directory(fitted, tmp_path):
    fitted.save(tmp_path)
    return tmp_path


def test_mining_returns_only_the_generating_rule():
    [rule] = fit_context(generate_rooms(60)[0]).config.rules
    assert rule.rule == "handle within door"
    assert rule.support.model_dump() == {"pairs": 60, "targets": 1, "anchors": 1}
    assert rule.size[0] < (14 * 20 / (120 * 300)) ** 0.5 < rule.size[1]


def test_fit_sets_missing_overlap_from_subset_and_keeps_explicit_overlap():
    images = [
        Annotations(
            scene=build_scene(("person", [0, 0, 100, 100]), ("car", [0, 100 - occluded, 100, 200])),
            visibility=np.array([1 - occluded / 100, 1]),
        )
        for occluded in [10, 60] * 10
    ]
    dataset = replace(generate_rooms(1)[0], images=images, classes=("person", "car"))
    rule = {"rule": "car under person", "topology": "overlap"}
    rules = [rule, rule | {"subset": "heavy"}, rule | {"overlap": 0.3}]
    fitted = fit_context(dataset, config=parse_config({"rules": rules}, "")).config.rules
    assert [(item.overlap, item.support.pairs) for item in fitted] == [
        (0.09, 20),
        (0.54, 10),
        (0.3, 10),
    ]


def test_iou_targets_are_fraction_of_matched_thresholds():
    crowd = build_scene(("a", [300, 300, 400, 400]))
    labels = Annotations(scene=build_scene(("a", [0, 0, 100, 100])), ignored=crowd)
    boxes = ([0, 0, 100, 72], [0, 0, 100, 92], [0, 0, 100, 60], [310, 310, 320, 320])
    detections = build_scene(*(("a", box) for box in boxes), ("b", [0, 0, 100, 100]))
    np.testing.assert_array_equal(compute_iou_targets(detections, labels), [0.5, 0.4, 0, np.nan, 0])


def test_mlp_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    shapes = mlp.Ensemble.get_shapes(3)
    model, gradient = (
        mlp.Ensemble(*(rng.normal(0, 0.3, (1, *shape)) for shape in shapes)) for _ in "12"
    )
    inputs, targets = rng.normal(size=(8, 3)), rng.random(8)
    mlp._backpropagate(model, inputs, targets, gradient)

    def loss():
        return np.mean(np.logaddexp(0, model(inputs)) - targets * model(inputs))

    for values, grads in zip(model, gradient, strict=True):
        step, before = rng.normal(size=values.shape) * 1e-7, loss()
        values += step
        assert loss() - before == pytest.approx((grads * step).sum(), rel=1e-3)
    logits, attributions = model.predict_with_attributions(inputs)
    np.testing.assert_allclose(
        (model(inputs * (1 + 1e-7)) - logits) / 1e-7, attributions.sum(1), atol=1e-5
    )


def test_saved_context_improves_ap_on_held_out_images(fitted, context_directory):
    assert fitted.config.scores == "rescorer"
    assert fitted.gains["own"].ap < fitted.gains["rescorer"].ap / 2
    context, (dataset, detections) = (
        nearfar.load_context(context_directory),
        generate_rooms(50, seed=1),
    )
    refined = [context.refine(scene) for scene in detections]
    before, after = (
        score_detection(zip(dataset.images, scenes, strict=True), ["handle"])["ap"]
        for scenes in (detections, refined)
    )
    assert before < 0.7 < 0.9 < after
    np.testing.assert_array_equal(refined[0].scores, fitted.context.refine(detections[0]).scores)
    for old, new in zip(detections, refined, strict=True):
        assert new.detector_score.tolist() == old.scores.tolist()
        assert list(map(bool, new.reasons)) == [*(old.scores != new.scores)]


def test_rescorer_is_invariant_to_input_order_and_unknown_classes(fitted):
    scene = generate_rooms(1, seed=2)[1][0]
    objects = list(zip(scene.labels, scene.boxes, scene.scores, strict=True))
    others = [("cat", [0, 0, 50, 50], 0.77), ("fly", [0, 0, 0, 0], 0.001)]
    shuffled = fitted.context.refine(build_scene(*others, *objects[::-1]))
    assert shuffled.scores.tolist() == [0.77, 0.001, *fitted.context.refine(scene).scores[::-1]]


def test_refine_lists_duplicate_dropped_below_threshold(fitted):
    scene = generate_rooms(1, seed=2)[1][0]
    door = scene.boxes[0]
    objects = [("door", door, 0.9), ("door", door + 3, 0.89), ("handle", scene.boxes[1], 0.3)]
    refined = fitted.context.refine(build_scene(*objects), threshold=0.85)
    [dropped] = refined.to_dict()["dropped"]
    assert (dropped["box"], dropped["detector_score"]) == ((door + 3).tolist(), 0.89)
    assert any("lowered: it overlaps a surer door" in reason for reason in dropped["reasons"])


def test_fit_keeps_scores_without_significant_gain():
    dataset, detections = generate_rooms(40, ambiguous=False)
    result = fit_context(dataset, detections)
    assert (result.config.scores, result.rescorer) == ("keep", None)
    np.testing.assert_array_equal(result.context.refine(detections[0]).scores, detections[0].scores)


def test_fit_keeps_scores_with_too_few_images():
    dataset, detections = generate_rooms(40)
    result = fit_context(dataset, detections[:10])
    assert (result.config.scores, len(result.config.rules)) == ("keep", 1)
    assert "fewer than 20" in result.notes[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": "elsewhere.jpg"}, "elsewhere.jpg.*no image of this name"),
        ({"labels": np.array(["door", "handel", "fly", "fly"], object)}, "'handel'.*'handle'"),
        ({"scores": np.full(4, np.nan)}, "needs a score"),
        ({"width": 320}, "320×480"),
    ],
)
def test_fit_rejects_detections_that_mismatch_dataset(change, message):
    dataset, detections = generate_rooms(3)
    with pytest.raises(InputError, match=message):
        fit_context(dataset, [*detections[:2], replace(detections[2], **change)])


def test_manually_added_rule_promotes_and_blocks_overwriting(context_directory):
    reject_edited_config(context_directory)
    with (context_directory / "context.yaml").open("a") as file:
        file.write("- sign within door\n")
    scene = build_scene(("door", [0, 0, 120, 300]), ("sign", [10, 10, 30, 30], 0.2))
    assert nearfar.load_context(context_directory).refine(scene).scores[1] > 0.3
    with pytest.raises(UsageError, match="edited by hand"):
        reject_edited_config(context_directory)


def test_load_context_rejects_corrupt_or_missing_rescorer(context_directory):
    file = context_directory / "rescorer.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UsageError, match=r"rescorer\.safetensors is corrupt"):
        nearfar.load_context(context_directory)
    file.unlink()
    with pytest.raises(UsageError, match="is missing"):
        nearfar.load_context(context_directory)


def test_calibrator_preserves_per_class_count_above_threshold():
    rng = np.random.default_rng(0)
    classes, scores = np.arange(2000) % 2, rng.uniform(0.05, 1, 2000)
    logits = 4 * scores - 2 * classes + rng.normal(0, 0.3, 2000)
    calibrated = ScoreCalibrator.fit(logits, scores, classes, 2)(logits, classes)
    for in_class in (classes == 0, classes == 1):
        assert (calibrated[in_class] > 0.7).sum() == pytest.approx(
            (scores[in_class] > 0.7).sum(), rel=0.15
        )
        assert (np.argsort(calibrated[in_class]) == np.argsort(logits[in_class])).all()


def test_harmed_classes_require_consistent_loss_across_folds():
    gains = np.array([[0.1, -0.05, 0.2], [0.12, -0.06, -0.3], [0.09, -0.04, np.nan]] * 2)[:5]
    before = FoldAps(np.full(3, 0.5), np.full((5, 3), 0.5), 0.5)
    after = FoldAps(0.5 + np.nanmean(gains, axis=0), 0.5 + gains, 0.5)
    assert Gain(before, after).harmed_classes.tolist() == [1]


def test_fit_accepts_label_variants_and_excluded_classes():
    dataset, detections = generate_rooms(30)
    names = {"door": "Door", "handle": "handle", "fly": "moth"}
    renamed = [
        replace(item, labels=np.array([names[label] for label in item.labels], object))
        for item in detections
    ]
    with pytest.raises(InputError, match=r"leave_alone: \[moth\]"):
        fit_context(dataset, renamed)
    result = fit_context(dataset, renamed, parse_config({"leave_alone": ["moth"]}, "my.yaml"))
    refined = result.context.refine(renamed[0])
    assert refined.extras["links"] == [{"rule": "handle within door", "target": 1, "anchor": 0}]
    assert (refined.scores != renamed[0].scores).tolist()[1:3] == [True, False]
