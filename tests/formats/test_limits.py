"""The command rejects input beyond each limit of docs/limits.md, in bounded memory and time."""

import json
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from helpers.datasets import format_kitti_row, make_coco, write_file, write_image, write_lines

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the resource limits are specific to Linux"
)

# One process runs every command, since start-up takes longer than a rejection.
LIMITED_RUNNER = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (1_500_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (40,) * 2)
from nearfar.cli.app import main
results = {}
for command in sys.argv[1:]:
    sys.argv, stderr = ["nearfar", *command.split()], io.StringIO()
    try:
        with contextlib.redirect_stderr(stderr):
            main()
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else repr(error)
        results[command] = status, stderr.getvalue()
print(json.dumps(results))
"""
EXPECTED_ERRORS = {
    "order huge.json": "over the limit of 250 MB for a line",
    "context fit huge.json --out x": "3,000 MB, and the limit for such a file is 2,000 MB",
    "order deep.json": "nested too deep",
    "context fit deep.json --out x": "nested too deep",
    "order deep-nan.json": "nested too deep",
    "order nested.jsonl": "nested over 250 deep",
    "order nested-results.json --dataset set.json": "nested over 250 deep",
    "order crowd.jsonl": "the limit is 10,000",
    "context fit crowd.json --out x": "image 1: too many objects",
    "order crowd.txt --image-size 64x48": "line 10001: too many objects",
    "context fit kitti --out x": "line 10001: too many objects",
    "order huge.txt --image-size 64x48": "250 MB",
    "order images/huge.txt": "limit of 250 megapixels",
    "order one.jsonl --depth-maps images/huge.png --depth-kind inverse": "250 megapixels",
    "order one.jsonl --depth-maps huge.npy --depth-kind inverse": "250 megapixels",
    "context fit huge.mat --out x": "the limit for such a file is 8 MB",
    "context fit packed.mat --out x": "decompresses to over the limit of 32 MB",
    "context fit huge-xml --out x": "the limit for such a file is 8 MB",
    "context fit deep-xml --out x": "nested over 50 deep",
    "context fit entities-xml --out x": "declares entities",
    "refine one.jsonl --context huge.yaml": "the limit for such a file is 4 MB",
    "refine one.jsonl --context deep.yaml": "nested over 50 deep",
    "refine one.jsonl --context cycle.yaml": "nested over 50 deep",
    "refine one.jsonl --context aliases.yaml": "aliases stand for more than 4 MB",
    "context fit aliases.yaml --out x": "aliases stand for more than 4 MB",
    "refine one.jsonl --context minutes.yaml": "over 100,000 characters",
    "refine one.jsonl --context rules.yaml": "limit of 10,000 rules",
    "refine one.jsonl --context chain.yaml": "over 50 deep",
    "refine cars.jsonl --context cars.yaml": "the limit is 20,000,000",
    "context fit classes.json --detections one.jsonl --out x": "a rescorer takes up to 5,000",
}


def write_sparse_file(path, size=3 * 10**9):
    os.truncate(write_file(path, ""), size)


def make_scene(car_count=1, **extras):
    objects = [{"label": "car", "box": [0, 0, 9, 9], "score": 0.5}] * car_count
    return {"source": "1.jpg", "width": 200, "height": 100, "objects": objects, **extras}


def write_inputs(root):
    for name in ("huge.json", "huge.txt", "huge.mat", "huge.yaml", "huge-xml/a.xml"):
        write_sparse_file(root / name)
    deep, nested = "[" * 500_000 + "]" * 500_000, json.loads("[" * 300 + "]" * 300)
    write_file(root / "deep.json", deep)
    write_file(root / "deep-nan.json", f"[NaN, {deep}]")
    write_lines(root / "one.jsonl", [make_scene()])
    write_lines(root / "nested.jsonl", [make_scene(note=nested)])
    write_file(root / "set.json", make_coco([]))
    result = {"image_id": 1, "category_id": 1, "bbox": [5, 5, 9, 9], "note": nested}
    write_file(root / "nested-results.json", [result])
    write_lines(root / "crowd.jsonl", [make_scene(10_001)])
    write_file(root / "crowd.json", make_coco([(1, 1, [5, 5, 9, 9], {})] * 10_001))
    write_file(root / "crowd.txt", "0 0.5 0.5 0.1 0.1\n" * 200_000)
    write_file(root / "kitti/label_2/a.txt", format_kitti_row("Car", [1, 1, 9, 9], 5) * 50_000)

    png = bytearray(write_image(root / "images/huge.png", (1, 1)).read_bytes())
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (root / "images/huge.png").write_bytes(png)
    write_file(root / "images/huge.txt", "0 0.5 0.5 0.1 0.1\n")
    np.lib.format.open_memmap(root / "huge.npy", "w+", np.uint8, (16_000, 16_000))

    compressed = zlib.compress(bytes(10**6))
    variables = (struct.pack("<II", 15, len(compressed)) + compressed) * 3000
    (root / "packed.mat").write_bytes(bytes(125) + b"\1IM" + variables)

    write_file(root / "deep-xml/a.xml", "<annotation>" * 100_000 + "</annotation>" * 100_000)
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    write_file(
        root / "entities-xml/a.xml", f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]><a>&e9;</a>'
    )

    write_file(root / "deep.yaml", "rules:\n" + "- " * 500_000)
    write_file(root / "cycle.yaml", "rules: &again [*again]")
    levels = [f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]" for n in range(12)]
    write_file(root / "aliases.yaml", "\n".join(["a0: &a0 ha", *levels, "names: *a12"]))
    write_file(root / "minutes.yaml", "format: 1" + ":1" * 1_000_000)
    write_file(root / "rules.yaml", {"rules": ["car near car"] * 10_001})
    chain = [{"rule": f"c{n} near car", "makes": f"c{n + 1}"} for n in range(1000)]
    write_file(root / "chain.yaml", {"rules": chain})
    write_lines(root / "cars.jsonl", [make_scene(1000)])
    write_file(root / "cars.yaml", {"rules": ["car near car"] * 1000})
    classes = [{"id": number, "name": f"c{number}"} for number in range(5001)]
    write_file(
        root / "classes.json", make_coco([(1, 1, [5, 5, 9, 9], {})]) | {"categories": classes}
    )


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    write_inputs(root := tmp_path_factory.mktemp("limits"))
    # Each thread of BLAS reserves memory of its own.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", LIMITED_RUNNER, *EXPECTED_ERRORS]
    output = subprocess.check_output(command, cwd=root, env=environment)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("command", EXPECTED_ERRORS)
def test_command_rejects_oversized_input_within_resource_limits(results, command):
    status, stderr = results[command]
    assert status in (1, 2) and EXPECTED_ERRORS[command] in stderr
