from dataclasses import replace

import numpy as np
import pytest
from helpers.browser import EXECUTABLE, launch_chromium
from PIL import Image

from nearfar import Scene, Tolerance
from nearfar.core.annotations import Annotations, Dataset
from nearfar.core.context_results import Link
from nearfar.core.scene import to_object_array
from nearfar.display.report import Report
from nearfar.display.report.scores import ScoreReport
from nearfar.metrics.evaluation import evaluate

pytestmark = pytest.mark.skipif(not EXECUTABLE, reason="needs chromium on PATH")

MARKUP = '</script><img src=x onerror="alert(1)"><!--{{7*7}}'
NAMES = ["bus", "door", "handle", "tree"]
BOXES = [[0, 20, 60, 110], [70, 10, 130, 100], [90, 50, 110, 70], [140, 10, 190, 60]]
DEPTHS = np.array([5.0, 10, 11, 30])
CAMERA = {"width": 200, "height": 120, "focal_px": 200.0}


def make_scene(source, names=NAMES, depths=DEPTHS):
    scene = Scene.of(
        BOXES,
        names,
        [0.9, 0.8, 0.6, 0.5],
        ["a", "b", "c", "d"],
        source=source,
        detector_score=np.array([np.nan, np.nan, 0.2, np.nan]),
        reasons=to_object_array([[], [], [f"raised: by {names[1]}"], []]),
        links=(Link(f"within {names[1]}", "c", "b"),),
        **CAMERA,
    )
    return scene.ordered(depths, Tolerance(2.5, "m"), order_std=[1] * 4, depth_m=depths)


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    scenes = Report(directory / "scenes.html")
    for scene in (make_scene("first.jpg"), make_scene(MARKUP, [MARKUP] * 4)):
        scenes.add(scene, Image.new("RGB", (200, 120), "teal"))
    scenes.add(Scene.of([], [], source="empty.jpg", **CAMERA))
    scenes.add(Scene.of(BOXES, NAMES, source="unordered.jpg", **CAMERA))
    scenes.add_error(MARKUP)
    scenes.write()

    scores, names = ScoreReport(directory / "scores.html"), [*NAMES[:3], MARKUP]
    annotations = [
        Annotations(
            scene=Scene.of(np.add(BOXES, shift), names, source=name, depth_m=DEPTHS, **CAMERA)
        )
        for shift, name in enumerate(("good", "bad"))
    ]
    bad = make_scene("bad", names, [20, 10, 11, 30])
    bad = replace(bad, boxes=np.vstack([bad.boxes[:3], [150, 80, 170, 110]]))
    dataset = Dataset(path=directory, format="coco", images=annotations, classes=tuple(names))
    result = evaluate(dataset, [make_scene("good", names), bad], breakdown=True, watch=scores.add)
    scores.write(result.figures, MARKUP)
    return directory


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_page(browser, report_directory):
    """Any script error, and any request except for the file itself, fails the test."""
    page, errors = browser.new_page(offline=True), []
    for event_name in ("pageerror", "console", "dialog"):
        page.on(event_name, lambda event: errors.append(event))
    page.on("request", lambda event: event.is_navigation_request() or errors.append(event))
    yield lambda name: page.goto(f"{report_directory.as_uri()}/{name}") and page
    page.close()
    assert not errors


def get_related_labels(page):
    relations = ("front", "level", "behind")
    return [
        page.locator(f"#details .{relation} .label").all_text_contents() for relation in relations
    ]


def test_hover_shows_relations_links_and_reasons(open_page):
    page = open_page("scenes.html")
    assert page.locator("#picture img").evaluate("image => image.naturalWidth") == 200
    bounds = page.locator("#picture").bounding_box()
    page.mouse.move(bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2)
    assert get_related_labels(page) == [["bus"], ["door"], ["tree"]]
    details = page.inner_text("#details")
    assert "Score 0.20 before context and 0.60 after, raised: by door" in details
    assert "“within door”: handle 3 and door 2" in details
    assert f"{int(make_scene('').relation('b', 'c').confidence * 100)}% conf." in details

    markers = [page.locator(f'#plan [data-row="{row}"]') for row in (0, 3)]
    bus, tree = (dot.bounding_box() for dot in markers)
    assert (bus["x"] < tree["x"], bus["y"] > tree["y"]) == (True, True)
    markers[1].click()
    page.mouse.move(0, 0)
    assert get_related_labels(page) == [["bus", "door", "handle"], [], []]


def test_keyboard_reaches_every_object_and_scene(open_page):
    page = open_page("scenes.html")
    for key in ["Tab"] * 6 + ["ArrowDown"]:
        page.keyboard.press(key)
    assert get_related_labels(page) == [["bus"], ["handle"], ["tree"]]
    page.keyboard.press("Escape")
    assert "Point at an object" in page.inner_text("#details")
    for name in (MARKUP, "empty.jpg", "unordered.jpg", "unordered.jpg"):
        page.keyboard.press("ArrowRight")
        assert page.inner_text("#name") == name
    page.reload()
    assert page.inner_text("#position") == "4 of 4"


def test_filter_matches_name_and_class(open_page):
    page = open_page("scenes.html")
    for text, position in (("TREE", "1 of 2"), ("zebra", "no match"), ("unord bus", "1 of 1")):
        page.fill("#filter", text)
        assert page.inner_text("#position") == position
    assert page.inner_text("#name") == "unordered.jpg"


def test_report_escapes_markup_in_names(open_page):
    page = open_page("scenes.html#scene-2")
    page.locator("#objects button").nth(2).focus()
    assert get_related_labels(page) == [[MARKUP]] * 3
    assert page.text_content(".notice li") == MARKUP
    assert page.locator("img").count() == 1
    page = open_page("scores.html")
    assert page.inner_text("h1") == MARKUP
    assert page.get_by_role("rowheader", name=MARKUP).count() == 2
    assert page.locator("img").count() == 0


def test_score_report_shows_charts_and_worst_scene_first(open_page):
    page = open_page("scores.html")
    assert page.inner_text(".tiles b") == f"{2 * 7 / (12 + 12):.3f}"
    confusion = page.locator("#confusion tbody td").all_text_contents()
    assert list(map(int, confusion)) == [5, 0, 2, 0, 4, 0, 2, 0, 5]
    assert page.locator("#order svg").count() == 3
    assert page.inner_text("#name") == "bad"
    assert "1 missed, 1 false, 2 misordered · 1 of 6 pairs correct" in page.inner_text("#summary")
    page.locator("#objects button", has_text="door").focus()
    assert "misordered: labelled in front" in page.inner_text("#details .behind li:has-text('bus')")


@pytest.mark.parametrize("name", ["scenes.html#scene-2", "scores.html"])
def test_report_fits_phone_viewport(open_page, name):
    page = open_page(name)
    page.set_viewport_size({"width": 360, "height": 740})
    page.locator("#objects button").nth(2).click()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
