"""Time reading, drawing and the `predict` command: python benchmarks/image_io.py [MODEL]"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import nearfar
from nearfar.formats.media.images import read_frame

EXAMPLE_IMAGE = Path(__file__).parents[1] / "examples" / "street.jpg"
# On Linux a child inherits its parent's peak RSS, so a small process starts the command.
MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def time_function(name, function, run_count=15):
    """Print the median time, since caches bias the minimum. `function` takes the run index."""
    seconds = []
    for run in range(run_count):
        start = time.perf_counter()
        function(run)
        seconds.append(time.perf_counter() - start)
    print(f"{name:52} {np.median(seconds) * 1000:8.2f} ms")


def time_command(name, *arguments):
    command = [sys.executable, "-c", MEASURE_SCRIPT, sys.executable, "-m", "nearfar", *arguments]
    runs = [subprocess.check_output(command).split() for _ in range(4)]
    seconds, megabytes = min(tuple(map(float, run)) for run in runs)
    print(f"{name:52} {seconds * 1000:8.0f} ms {megabytes:6.0f} MB")


def generate_scene(count, size, seed):
    """Return people on flat ground. Each seed gives other depths, and so other label texts."""
    rng, (width, height) = np.random.default_rng(seed), size
    depths, xs = rng.uniform(5, 50, count), rng.uniform(0, width, count)
    heights, bottoms = 1.7 * width / depths, height * 0.4 + 1.5 * width / depths
    boxes = np.column_stack([xs - heights / 5, bottoms - heights, xs + heights / 5, bottoms])
    scene = nearfar.Scene.of(boxes, ["person"] * count, width=width, height=height)
    return scene.ordered(depths, nearfar.Tolerance(2.5, "m"), depth_m=depths)


def time_drawing(size, count, arrows, run_count=15):
    image = np.asarray(Image.open(EXAMPLE_IMAGE).resize(size))
    name = f"draw {size[0]}×{size[1]}, {count} objects{', arrows' * arrows}"
    time_function(
        name, lambda run: nearfar.draw(generate_scene(count, size, run), image, arrows), run_count
    )


def main(temp_directory):
    large_jpeg = temp_directory / "phone.jpg"
    Image.open(EXAMPLE_IMAGE).resize((4032, 3024)).save(large_jpeg, quality=92)
    array = np.zeros((375, 1242, 3), dtype=np.uint8)
    time_function("read an RGB array", lambda _: read_frame(array))
    time_function("read a 12-megapixel JPEG in full", lambda _: read_frame(large_jpeg), 5)
    time_function(
        "read it for a 0.3-megapixel network", lambda _: read_frame(large_jpeg, pixels=300_000), 5
    )
    for count, arrows in ((10, False), (10, True), (30, False), (300, False)):
        time_drawing((1280, 720), count, arrows)
    time_drawing((8064, 6048), 10, True, run_count=3)

    model = ["--model", *sys.argv[1:2]] if sys.argv[1:] else []
    (image_directory := temp_directory / "images").mkdir()
    for index in range(200):
        (image_directory / f"{index}.jpg").symlink_to(EXAMPLE_IMAGE)
    time_command("nearfar --help", "--help")
    for name, source in (
        ("one image", EXAMPLE_IMAGE),
        ("12 megapixels", large_jpeg),
        ("200 images", image_directory),
    ):
        time_command(f"predict {name}", "predict", source, *model)
        time_command(
            f"predict {name}, drawn", "predict", source, *model, "--out", temp_directory / "out"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory))
