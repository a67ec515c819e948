"""End-to-end throughput and memory: python benchmarks/video.py CLIP [--only PART]

`video`    CLIP, looped at 1280×720: frames per second with and without drawing.
`memory`   Peak memory for 1,000 and 10,000 frames, drawn and saved.
`images`   Its frames as a directory of 1242×375 JPEGs: images per second, and the network's alone.
`ray`      The same directory with `--ray local`.
`sizes`    Directories of thumbnails, of 48-megapixel images, and of images of random sizes.

Rates include the command's startup, and are printed with the CPU time per frame.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

import nearfar
from nearfar.backends.model_directory import BUNDLED, NETWORK
from nearfar.backends.openvino_engine import Engine
from nearfar.formats.media.mp4 import Mp4Writer

FPS = 30
PARTS = ("video", "memory", "images", "ray", "sizes")
# On Linux a child inherits its parent's peak RSS, so a small process starts the command.
MEASURE_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


def measure_command(name, count, source, *options):
    predict = [sys.executable, "-m", "nearfar", "predict", source, "--json", "--fov-deg", "60"]
    output = subprocess.check_output([sys.executable, "-c", MEASURE_SCRIPT, *predict, *options])
    seconds, cpu_s, megabytes = map(float, output.split())
    print(
        f"{name:32} {count:6,} frames {count / seconds:6.1f} per second "
        f"{1000 * cpu_s / count:6.1f} ms of CPU each {megabytes:5.0f} MB"
    )


def measure_network(count):
    engine = Engine(BUNDLED / "street" / NETWORK).split_into_streams()
    engine(canvas := np.zeros((1, 384, 1248, 3), dtype=np.uint8))
    start = time.perf_counter()
    with ThreadPoolExecutor(engine.stream_count) as executor:
        list(executor.map(engine, [canvas] * count))
    rate = count / (time.perf_counter() - start)
    print(f"{'the network alone':32} {count:6,} frames {rate:6.1f} per second")


def generate_images(clip, sizes):
    for frame, size in zip(cycle(islice(nearfar.read_video(clip), 60)), sizes):
        yield ImageOps.fit(Image.fromarray(frame.rgb), size)


def write_looped_video(clip, count, temp_directory):
    """Encode 60 frames once, and repeat their packets for `count` frames."""
    short_path, long_path = temp_directory / "short.mp4", temp_directory / f"{count}.mp4"
    if not short_path.exists():
        with Mp4Writer(short_path) as writer:
            for index, image in enumerate(generate_images(clip, [(1280, 720)] * 60)):
                writer.write_frame(image, index / FPS)
    with av.open(short_path) as source, av.open(long_path, "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        packets = [(bytes(packet), packet.is_keyframe) for packet in source.demux() if packet.size]
        for index in range(count):
            content, is_keyframe = packets[index % len(packets)]
            packet = av.Packet(content)
            packet.stream, packet.is_keyframe = stream, is_keyframe
            packet.pts, packet.dts, packet.duration = index, index, 1
            packet.time_base = Fraction(1, FPS)
            target.mux(packet)
    return long_path


def write_image_directory(clip, sizes, count, temp_directory):
    directory = Path(tempfile.mkdtemp(dir=temp_directory))
    for index, image in enumerate(generate_images(clip, sizes)):
        image.save(directory / f"{index}.jpg", quality=92)
    for index in range(len(sizes), count):
        (directory / f"{index}.jpg").hardlink_to(directory / f"{index % len(sizes)}.jpg")
    return directory


def main(clip, only, frames, temp_directory):
    parts = only or PARTS
    output_options = ("--out", temp_directory / "scenes.jsonl")
    if "video" in parts:
        video = write_looped_video(clip, frames, temp_directory)
        measure_command("720p", frames, video, *output_options)
        measure_command("720p, drawn and encoded", frames, video, "--out", temp_directory / "out")
    for count in (frames, 10 * frames) if "memory" in parts else ():
        measure_command(
            "720p, drawn",
            count,
            write_looped_video(clip, count, temp_directory),
            "--out",
            temp_directory / "out",
        )
    if {"images", "ray"} & {*parts}:
        directory = write_image_directory(
            clip, [(1242, 375)] * 60, count := 10 * frames, temp_directory
        )
        if "images" in parts:
            measure_command("JPEGs", count, directory, *output_options)
            measure_network(frames)
        if "ray" in parts:
            measure_command(
                "JPEGs, --ray local", count, directory, *output_options, "--ray", "local"
            )
    mixed_sizes = np.random.default_rng(0).integers(200, 1600, (200, 2)).tolist()
    for name, sizes, count in (
        ("thumbnails", [(160, 120)] * 60, frames),
        ("48 megapixels", [(8064, 6048)], frames // 20),
        ("mixed sizes", mixed_sizes, frames),
    ):
        if "sizes" in parts:
            measure_command(
                name,
                count,
                write_image_directory(clip, sizes, count, temp_directory),
                *output_options,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("--frames", type=int, default=1000)
    with tempfile.TemporaryDirectory() as directory:
        main(**vars(parser.parse_args()), temp_directory=Path(directory))
