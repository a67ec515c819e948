import csv
import json
import os
import signal
import subprocess
import sys
from base64 import b64decode
from importlib.metadata import version
from io import BytesIO
from pathlib import Path

import pytest
from helpers import fake_model
from PIL import Image

from nearfar.pipeline import factory


def save_image(name, cars=3, size=(320, 240), **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, cars).save(name, **{"quality": 100, **options})


def parse_scenes(text):
    return [json.loads(line) for line in text.splitlines()]


def list_files(directory):
    return sorted(str(f.relative_to(directory)) for f in Path(directory).rglob("*") if f.is_file())


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def predict(monkeypatch, run_command):
    monkeypatch.setattr(factory, "load", fake_model.load_predictor)

    return lambda *arguments: run_command("predict", *arguments)


def test_predict_json_lines_equal_the_python_results(predict):
    save_image("p/a.png"), save_image("p/b.JPG", cars=1)
    status, out, err = predict("p", "--json")
    assert (status, err) == (0, "")
    model = fake_model.load_predictor()
    assert parse_scenes(out) == [model.predict(name).to_dict() for name in ("p/a.png", "p/b.JPG")]


def test_predict_passes_options_to_the_predictor(predict):
    save_image("a.png")

    def scene(*arguments):
        return json.loads(predict("a.png", "--json", *arguments)[1])

    assert scene()["objects"][0]["depth_m"] is None
    assert scene("--focal-px", "700")["objects"][0]["depth_m"] == 10
    assert scene("--fov-deg", "90")["focal_px"] == pytest.approx(160)
    assert len(scene("--threshold", "0.6")["objects"]) == 1
    assert scene("--focal-px", "700")["relations"][0]["relation"] == "same_depth"
    assert (
        scene("--focal-px", "700", "--same-depth", "1m")["relations"][0]["relation"]
        == "in_front_of"
    )
    assert "relations" not in scene("--no-relations")


def test_predict_table_lists_relations_unless_disabled(predict):
    save_image("a.png")
    assert "#1 car in front of #3 car" in " ".join(predict("a.png")[1].split())
    assert "in front of" not in predict("a.png", "--no-relations")[1]


def test_predict_reports_failures_and_continues(predict):
    save_image("p/a.png"), save_image("p/z.png")
    Path("p/b.jpg").write_text("no")
    Path("p/c.mp4").touch()
    status, out, err = predict("p", "gone.jpg", "--json", "--out", "o")
    assert status == 1
    assert [scene["source"] for scene in parse_scenes(out)] == ["p/a.png", "p/z.png"]
    for expected in ("b.jpg: not an image", "c.mp4: not a", "gone.jpg: no such", "3 failed"):
        assert expected in err
    assert list_files("o") == ["a.nearfar.jpg", "scenes.jsonl", "z.nearfar.jpg"]
    assert Path("o/scenes.jsonl").read_text() == out


def test_predict_keeps_the_scene_if_its_visualization_fails(predict):
    save_image("p/a.png"), save_image("p/b.png")
    Path("o/a.nearfar.jpg").mkdir(parents=True)
    status, _, err = predict("p", "--out", "o")
    assert status == 1 and "a.nearfar.jpg cannot be written" in err
    assert len(parse_scenes(Path("o/scenes.jsonl").read_text())) == 2


def test_predict_keeps_earlier_output_if_every_input_fails(predict):
    Path("bad.jpg").touch(), Path("kept.jsonl").write_text("earlier")
    for source in ("bad.jpg", "gone.jpg"):
        assert predict(source, "--out", "kept.jsonl", "--overwrite")[0] == 1
    assert Path("kept.jsonl").read_text() == "earlier"


def test_predict_lists_the_classes_once_for_empty_scenes(predict):
    save_image("a.png", cars=0), save_image("b.png", cars=0)
    status, out, err = predict("*.png", "--json")
    assert status == 0 and [scene["objects"] for scene in parse_scenes(out)] == [[], []]
    assert err.count("car, person") == 1


def test_predict_selects_the_output_format_by_suffix(predict):
    save_image("a.png")
    scene = json.loads(predict("a.png", "--json", "--out", "new/s.JSON")[1])
    assert json.loads(Path("new/s.JSON").read_text()) == [scene]
    predict("a.png", "--out", "s.csv")
    rows = csv.DictReader(Path("s.csv").read_text().splitlines())
    assert [row["rank"] for row in rows] == ["1", "2", "3"]


@pytest.mark.parametrize("suffix", ["jpg", "PNG", "webp", "tif", "avif"])
def test_predict_visualization_is_upright_full_size_and_without_exif(predict, suffix):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x013B: "The photographer"})
    save_image("a.jpg", size=(400, 300), exif=exif)
    assert predict("a.jpg", "--out", f"drawn.{suffix}", "--arrows")[0] == 0
    with Image.open(f"drawn.{suffix}") as output:
        assert output.size == (300, 400) and 0x013B not in output.getexif()
        assert output.getextrema()[0][1] > 200


def test_predict_gives_same_name_inputs_separate_visualizations(predict):
    for name in ("x/a.jpg", "x/a.png", "x/a.png.jpg", "y/a.jpg"):
        save_image(name)
    assert predict("x", "y/a.jpg", "--out", "o")[0] == 0
    stems = ["x/a.jpg", "x/a.png", "x/a.png_", "y/a"]
    assert list_files("o") == ["scenes.jsonl", *(f"{stem}.nearfar.jpg" for stem in stems)]


@pytest.mark.parametrize("out", ["p", "p/sub", "p/drawn"])
@pytest.mark.parametrize("through_a_shell", [False, True])
def test_predict_rerun_into_the_source_directory_is_idempotent(predict, out, through_a_shell):
    save_image("p/a.jpg"), save_image("p/sub/a.jpg", cars=1)
    before = Path("p/sub/a.jpg").read_bytes()

    def run():
        sources = sorted(map(str, Path("p").iterdir())) if through_a_shell else ["p"]
        status, stdout, _ = predict(*sources, "--json", "--out", out)
        return status, len(parse_scenes(stdout)), list_files("p")

    first = run()
    assert first[:2] == (0, 2) and run() == first
    assert Path("p/sub/a.jpg").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a.png", "--out", "./a.png"], "is an input"),
        (["link.png", "--out", "a.png"], "is an input"),
        (["a.png", "b.png", "--out", "c.png"], "pass a directory"),
        (["a.png", "--out", "c.txt"], "pass a directory"),
        (["a.png", "--out", "b.png/"], "is a file"),
        (["a.png", "--arrows"], "--out"),
        (["a.png", "--same-depth", "near"], "not a tolerance"),
        (["a.png", "--focal-px", "700", "--fov-deg", "60", "--out", "o"], "not both"),
    ],
)
def test_predict_invalid_arguments_change_no_file(predict, arguments, cause):
    save_image("a.png"), save_image("b.png"), Path("link.png").symlink_to("a.png")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = predict(*arguments)
    assert (status, out) == (2, "") and cause in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_predict_escapes_control_characters_in_file_names(predict):
    save_image(os.fsdecode(b"p/caf\xe9 \x1b[2J[red].png"))
    Path("p/\x1b[2J.png").touch()
    _, out, err = predict("p", "--out", "o")
    assert r"p/caf\xe9 \x1b[2J[red].png" in out and "\x1b" not in out + err
    assert len(list_files("o")) == 2


def start_blocked_command(*arguments):
    """Start the command with more output than a pipe holds, so that it blocks until read."""
    for index in range(60):
        save_image(f"p/{index}.png", cars=20)
    command = [sys.executable, fake_model.__file__, "predict", "p", "--json", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0)
    assert process.stdout.read(1) == b"{"
    return process


@pytest.mark.parametrize("arguments", [[], ["--out", "s.json"]])
def test_predict_finishes_the_output_file_after_a_closed_pipe(arguments):
    with start_blocked_command(*arguments) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    if arguments:
        assert len(json.loads(Path("s.json").read_text())) == 60


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_predict_sigint_leaves_a_valid_partial_output():
    with start_blocked_command("--out", "o/s.json") as process:
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    saved = json.loads(Path("o/s.json").read_text())
    assert process.returncode == 130 and f"interrupted: {len(saved)} done\n" in err.decode()
    assert saved == parse_scenes(b"{" + out) and 0 < len(saved) < 60
    assert list_files("o") == [".s.json.unfinished/journal", "s.json"]


def test_predict_version_and_help_import_no_heavy_library():
    def run(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "nearfar", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    assert run("--version").stdout == f"nearfar {version('nearfar')}\n"
    imported = {line.split("|")[-1].strip() for line in run("predict", "-h").stderr.splitlines()}
    assert "typer" in imported and not imported & {"numpy", "PIL", "openvino", "torch"}


@pytest.mark.parametrize(
    "option", ["--depth-maps maps", "--depth-maps maps/a.png", "--context coco --stuff maps"]
)
def test_predict_never_overwrites_a_depth_map_or_mask(predict, option):
    save_image("a.jpg"), save_image("maps/a.png")
    before = Path("maps/a.png").read_bytes()
    status, _, errors = predict("a.jpg", "--out", "maps/a.png", *option.split())
    assert (status, Path("maps/a.png").read_bytes()) == (2, before)
    assert "would be overwritten" in errors


def test_predict_report_and_label_studio_tasks_include_every_image(predict):
    save_image("p/a.png"), save_image("p/b.png", cars=1), Path("p/c.png").touch()
    assert predict("p", "--out", "t.ls.json", "--report", "r.html")[0] == 1
    tasks = json.loads(Path("t.ls.json").read_text())
    assert [task["data"]["image"].rpartition("=")[2] for task in tasks] == ["p/a.png", "p/b.png"]
    assert 'value="car"' in Path("t.ls.xml").read_text()
    page = Path("r.html").read_text()
    assert page.count("data:image/webp") == 2 and "c.png: the file is empty" in page


def test_predict_scene_renders_on_its_image_in_a_notebook():
    save_image("a.png")
    shown = fake_model.load_predictor().predict("a.png")._repr_mimebundle_(include=None)
    assert Image.open(BytesIO(b64decode(shown["image/jpeg"]))).size == (320, 240)
