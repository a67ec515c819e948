"""A model without a network. Run as a script, it is the `nearfar` command with this model."""

import signal

from nearfar import Scene, Tolerance
from nearfar.detectors.base import Detector
from nearfar.pipeline import factory
from nearfar.pipeline.predictor import Predictor


class CountingDetector(Detector):
    """Detects as many cars as the first pixel's value, 2 m apart from 10 m on."""

    classes = ("car", "person")
    threshold = 0.3
    same_depth = Tolerance(2.5, "m")
    pixels = 10_000

    def detect(self, frame):
        cars = range(frame.rgb[0, 0, 0])
        depths = [10 + 2 * car for car in cars]
        scene = Scene.of(
            [[5 + car, 20, 40 + car, 60] for car in cars],
            ["car" for _ in cars],
            [0.5 if car else 0.9 for car in cars],
            width=frame.width,
            height=frame.height,
            source=frame.source,
            focal_px=frame.focal_px,
        )
        return scene.ordered(depths, self.same_depth, depth_m=depths if frame.focal_px else None)


def load_predictor(*_, **__):
    return Predictor(CountingDetector())


if __name__ == "__main__":
    if hasattr(signal, "SIGHUP"):  # Under nohup, the test process passes on an ignored SIGHUP.
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
    from nearfar.cli.app import main

    factory.load = load_predictor
    main()
