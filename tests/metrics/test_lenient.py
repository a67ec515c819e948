import json

import pytest
from helpers.datasets import make_coco, write_file
from typer.testing import CliRunner

from nearfar import Scene
from nearfar.cli.app import app
from nearfar.context.config import parse_config
from nearfar.core.annotations import Annotations
from nearfar.core.local_context import LocalContext
from nearfar.metrics.detection import score_detection
from nearfar.metrics.evaluator import Sample
from nearfar.metrics.lenient import LenientEvaluator, resolve_local_context

LOCAL = LocalContext(enlarge=0.5)
KNOB, ENLARGED, OTHER = [100, 100, 120, 120], [95, 95, 125, 125], [300, 300, 320, 320]


def compute_aps(boxes, ground_truth=(KNOB, OTHER)):
    """Return the strict and the lenient AP50 of `boxes`, sorted by descending score."""
    size = {"width": 1000, "height": 1000}
    labels = Annotations(scene=Scene.of(ground_truth, ["knob"] * len(ground_truth), **size))
    detections = Scene.of(boxes, ["knob"] * len(boxes), [0.9, 0.8, 0.7, 0.6][: len(boxes)], **size)
    lenient = LenientEvaluator(["knob"], LOCAL)
    lenient.add_sample(Sample(labels, detections, detections))
    return score_detection([(labels, detections)], ["knob"])["ap50"], lenient.compute_metrics()[
        "lenient"
    ]["ap50"]


def test_lenient_accepts_enlarged_box():
    assert compute_aps([ENLARGED], [KNOB]) == (0, 1)


@pytest.mark.parametrize("both", [[KNOB, ENLARGED], [ENLARGED, KNOB]])
def test_lenient_counts_both_sizes_once(both):
    assert compute_aps([*both, OTHER])[1] == 1
    assert compute_aps(both)[1] == pytest.approx(51 / 101)


def test_lenient_counts_third_detection_as_false_positive():
    assert compute_aps([KNOB, ENLARGED, ENLARGED, OTHER])[1] == pytest.approx(
        (51 + 50 * 2 / 3) / 101
    )


def test_lenient_does_not_enlarge_large_object():
    assert compute_aps([[50, 50, 350, 350]], [[100, 100, 300, 300]]) == (0, 0)


def test_local_context_needs_one_class_of_a_preset_name():
    config = parse_config({"preset": "citypersons", "local": {"classes": ["pedestrian"]}}, "mine")
    classes = ["pedestrian", "rider"]
    assert resolve_local_context(config, classes).applies_to(classes).tolist() == [True, False]
    with pytest.raises(ValueError, match=r"mine: local\.classes: unknown class 'pedestrian'"):
        resolve_local_context(config, ["rider"])


def test_eval_lenient_keeps_other_metrics_strict(tmp_path):
    labels = write_file(tmp_path / "val.json", make_coco([(1, 1, [20, 20, 10, 10], {})]))
    detections = [{"image_id": 1, "category_id": 1, "bbox": [17, 17, 16, 16], "score": 0.9}]
    arguments = [
        "eval",
        str(labels),
        "--predictions",
        str(write_file(tmp_path / "found.json", detections)),
    ]
    config = write_file(tmp_path / "context.yaml", "local: {enlarge: 0.5}")
    metrics = json.loads(
        CliRunner().invoke(app, [*arguments, "--json", "--lenient", str(config)]).stdout
    )
    assert (metrics["ap50"], metrics["lenient"]["ap50"]) == (0, 1)
    assert (
        "all classes  1.000"
        in CliRunner().invoke(app, [*arguments, "--lenient", str(config)]).stdout
    )
    write_file(config, "rules: []")
    result = CliRunner().invoke(app, [*arguments, "--lenient", str(config)])
    assert "no `local` section" in f"{result.exception} {result.stderr}"
