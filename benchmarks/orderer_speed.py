"""The orderer's load time, and its latency by object count.

python benchmarks/orderer_speed.py [--orderer DIR]
"""

import argparse
import subprocess
import sys
import timeit

import numpy as np

from nearfar.core.scene import Scene
from nearfar.ordering.orderer import load_orderer

LOAD_SCRIPT = """
import sys, time
import numpy
start = time.perf_counter()
from nearfar.ordering.orderer import load_orderer
load_orderer(sys.argv[1])
print(time.perf_counter() - start)
"""


def generate_street_scene(count):
    rng = np.random.default_rng(count)
    scale = 1000 / rng.uniform(6, 70, count)
    x, bottom = rng.uniform(0, 1920, count), 540 + 1.5 * scale
    boxes = np.column_stack([x - scale, bottom - 1.6 * scale, x + scale, bottom])
    labels = rng.choice(["car", "person", "Truck", "gizmo"], count).tolist()
    return Scene.of(boxes, labels, width=1920, height=1080, focal_px=1000.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--orderer", default="orderer")
    name = parser.parse_args().orderer
    load_times = [
        subprocess.check_output([sys.executable, "-c", LOAD_SCRIPT, name]) for _ in range(3)
    ]
    print(f"import and load, after NumPy: {min(map(float, load_times)) * 1000:8.1f} ms")
    for count in (2, 20, 100, 1000, 10_000):
        scene, repeats = generate_street_scene(count), max(5, 10_000 // max(count, 20))
        times = timeit.repeat(
            lambda scene=scene: load_orderer(name).order(scene), number=1, repeat=repeats
        )
        median, best = np.median(times) * 1000, min(times) * 1000
        print(f"{count:6} boxes: median {median:8.3f} ms, best {best:8.3f} ms")
    scenes = [generate_street_scene(20)] * 256
    best = min(timeit.repeat(lambda: load_orderer(name).order_all(scenes), number=1, repeat=5))
    print(f"    20 boxes, batch of 256: best {best / 256 * 1000:.3f} ms each")


if __name__ == "__main__":
    main()
