from rich.cells import cell_len
from rich.color import ColorSystem
from rich.text import Text

from nearfar import Scene, Tolerance
from nearfar.display.table import format_scene


def make_scene(labels, **fields):
    return Scene.of([[100, 0, 300, 50]] * len(labels), labels, width=200, height=100, **fields)


def test_format_scene_formats_small_scene():
    scene = make_scene(["car", "person"], scores=[0.93, 0.71], source="a.jpg", focal_px=500)
    scene = scene.ordered([20, 10], Tolerance(2.5, "m"), depth_m=[20, 10])
    assert format_scene(scene).splitlines() == [
        "a.jpg  200×100, focal length 500 px, 2 objects",
        "  rank  object  id  score  layer   depth  lateral                  box",
        "     1  person   1   0.71      1  10.0 m    2.0 m   100    0  300   50",
        "     2  car      0   0.93      2  20.0 m    4.0 m   100    0  300   50",
        "",
        "  #1 person  in front of  #2 car  60%",
    ]
    colored = format_scene(scene, palette=ColorSystem.TRUECOLOR)
    assert Text.from_ansi(colored).plain.replace("■", " ").split() == format_scene(scene).split()


def test_format_scene_lists_all_objects_but_limits_pairs():
    table = format_scene(make_scene(["person"] * 100).ordered(range(100), Tolerance(0.5, "")))
    assert table.count("in front of") == 20 and "20 of 4,950 pairs" in table
    assert len(table.splitlines()) == 2 + 100 + 1 + 20 + 1


def test_format_scene_omits_ranks_and_escapes_labels():
    _, *rows = format_scene(make_scene(["[bold]x[/]", "自転車", "a\nb\x1b[2J"])).splitlines()
    assert [row.split()[0] for row in rows] == ["object", "[bold]x[/]", "自転車", r"a\nb\x1b[2J"]
    assert len({cell_len(row) for row in rows}) == 1
