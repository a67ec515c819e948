import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.context_scenes import build_scene, generate_rooms
from PIL import Image

from nearfar.context.config import read_config
from nearfar.core.boxes import to_xywh

DOOR = build_scene(("door", [0, 0, 120, 300], 1), ("handle", [9, 90, 20, 110], 0.2), source="a.jpg")


@pytest.fixture
def run(tmp_path, monkeypatch, run_command):
    """Run a command in a temporary directory, and return the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text(json.dumps(DOOR.to_dict()))
    Path("rules.yaml").write_text("rules: [handle within door]")

    return lambda line: run_command(*line.split())


def write_rooms(count):
    dataset, detections = generate_rooms(count)

    def to_results(scenes):
        return [
            {
                "image_id": image,
                "category_id": dataset.classes.index(label),
                "bbox": box,
                "score": s,
            }
            for image, scene in enumerate(scenes)
            for label, box, s in zip(
                scene.labels, to_xywh(scene.boxes).tolist(), scene.scores.tolist(), strict=True
            )
        ]

    content = {
        "images": [
            {"id": row, "file_name": f"{row}.jpg", "width": 640, "height": 480}
            for row in range(count)
        ],
        "categories": [{"id": row, "name": name} for row, name in enumerate(dataset.classes)],
        "annotations": to_results(labels.scene for labels in dataset.images),
    }
    Path("set.json").write_text(json.dumps(content))
    Path("detections.json").write_text(json.dumps(to_results(detections)))


def test_refine_with_a_fitted_context_raises_ap(run):
    write_rooms(60)
    status, stdout, errors = run("context fit set.json --detections detections.json --out doors")
    assert status == 0
    assert "handle within door" in stdout and "on held-out images" in stdout
    assert "trained on these images" in errors
    assert (
        run("refine detections.json --dataset set.json --context doors --out better.json")[0] == 0
    )
    before, after = (
        json.loads(run(f"eval set.json --predictions {name}.json --json")[1])["ap"]
        for name in ("detections", "better")
    )
    assert after > before + 0.05


def test_refine_and_context_fit_need_no_pytorch(run):
    write_rooms(20)
    script = (
        "import sys; from nearfar.cli.app import app\n"
        "app(sys.argv[1:], standalone_mode=False)\n"
        "app('refine in.jsonl --context c'.split(), standalone_mode=False)\n"
        "assert not {'torch', 'scipy', 'sklearn', 'openvino'} & set(sys.modules)"
    )
    fitting = ["context", "fit", "set.json", "--detections", "detections.json", "--out", "c"]
    subprocess.run([sys.executable, "-c", script, *fitting], check=True, capture_output=True)


def test_refine_table_lists_old_scores_reasons_and_links(run):
    status, stdout, _ = run("refine in.jsonl --context rules.yaml --threshold 0.4")
    assert status == 0
    assert "handle 1: 0.20 to 0.50, raised: handle within door (door at 1.00)" in stdout
    assert "handle within door: handle 1, door 0" in stdout


def test_refine_rejects_a_misspelled_class_and_logs_an_absent_one(run):
    Path("rules.yaml").write_text("rules: [door without sign, handel within door]")
    status, stdout, errors = run("refine in.jsonl --context rules.yaml --json")
    assert (status, stdout) == (2, "")
    assert "rules.yaml: rule 2 (handel within door): unknown class 'handel'" in errors
    assert "did you mean 'handle'" in errors
    Path("rules.yaml").write_text("rules: [door without sign]")
    status, stdout, errors = run("refine in.jsonl --context rules.yaml --json")
    assert json.loads(stdout)["links"] == [
        {"rule": "door without sign", "target": 0, "anchor": None}
    ]
    assert (status, "no scene had: sign" in errors) == (0, True)


def test_refine_rejects_a_misspelled_mapping_but_not_another_number(run):
    Path("rules.yaml").write_text("preset: storefront\nclasses: {knob: handel}")
    status, _, errors = run("refine in.jsonl --context rules.yaml")
    assert status == 2 and "classes.knob: unknown class 'handel'; did you mean 'handle'" in errors
    Path("in.jsonl").write_text(json.dumps(build_scene(("limit 50", [0, 0, 9, 9])).to_dict()))
    Path("rules.yaml").write_text("rules: [limit 30 above pole]")
    assert run("refine in.jsonl --context rules.yaml")[0] == 0


def test_refine_reports_an_invalid_scene_and_continues(run):
    bad = build_scene(("door", [0, 0, 9, 9], 87), source="b.jpg")
    Path("in.jsonl").write_text("\n".join(json.dumps(item.to_dict()) for item in (bad, DOOR)))
    status, stdout, errors = run("refine in.jsonl --context rules.yaml --json")
    assert (status, json.loads(stdout)["source"], "b.jpg" in errors) == (1, "a.jpg", True)


def test_refine_and_context_fit_never_overwrite_an_input(run):
    write_rooms(10)
    Path("context.yaml").write_text("rules: [handle within door]")
    assert run("context fit set.json --config context.yaml --out .")[0] == 2
    assert run("context fit set.json --out .")[0] == 2
    assert Path("context.yaml").read_text() == "rules: [handle within door]"
    assert run("refine in.jsonl --context rules.yaml --out in.jsonl")[0] == 2


def test_refine_uses_stuff_rules_fitted_on_label_images(run):
    write_rooms(10)
    Path("masks").mkdir()
    floor = Image.new("L", (64, 48))
    floor.paste(3, (0, 24, 64, 48))
    for name in (*range(10), "a"):
        floor.save(f"masks/{name}.png")
    Path("rules.yaml").write_text("stuff: {floor: 3}\nrules: [door overlaps floor]")
    assert run("context fit set.json --config rules.yaml --stuff masks --out fitted")[0] == 0
    rule = read_config("fitted").rules[0]
    assert (rule.support.pairs, 0.2 < rule.overlap < 0.4) == (10, True)
    assert "unused without masks" in run("refine in.jsonl --context rules.yaml")[2]
    scene = json.loads(run("refine in.jsonl --context rules.yaml --stuff masks --json")[1])
    assert [(link["target"], link["stuff"]) for link in scene["links"]] == [(0, "floor")]


def test_context_fit_replaces_an_edited_config_only_with_overwrite(run):
    write_rooms(10)
    assert run("context fit set.json --out c")[0] == run("context fit set.json --out c")[0] == 0
    (config := Path("c/context.yaml")).write_text("rules: []")
    assert run("context fit set.json --out c")[0] == 2 and config.read_text() == "rules: []"
    assert run("context fit set.json --out c --overwrite")[0] == 0
    assert "fitted" in config.read_text()
