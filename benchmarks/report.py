"""The size of an evaluation report, and a browser's time to display its first scene.

python benchmarks/report.py KITTI [--out FILE.html]
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import nearfar
from nearfar.display.report.scores import ScoreReport
from nearfar.formats.datasets import read_dataset
from nearfar.metrics.evaluation import evaluate

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.browser import launch_chromium

WAIT_FOR_FIRST_SCENE = """async () => {
    await document.querySelector("#picture img").decode();
    await new Promise(requestAnimationFrame);
    return performance.now() / 1000;
}"""


def write_page(dataset: Path, output_path: Path) -> None:
    report, start = ScoreReport(output_path), time.process_time()
    result = evaluate(read_dataset(dataset), nearfar.load(), breakdown=True, watch=report.add)
    evaluated = time.process_time()
    report.write(result.figures, dataset.name)
    print(f"{result.figures['pictures']:,} images, {output_path.stat().st_size / 1e6:.1f} MB")
    write_s = time.process_time() - evaluated
    print(f"CPU time: {evaluated - start:.1f} s to evaluate, {write_s:.1f} s to write")


def time_opening(file: Path) -> None:
    seconds, cpu_seconds = [], []
    with launch_chromium() as browser:
        for _ in range(5):
            page = browser.new_page()
            session = page.context.new_cdp_session(page)
            session.send("Performance.enable")
            page.goto(file.absolute().as_uri())
            seconds.append(page.evaluate(WAIT_FOR_FIRST_SCENE))
            metrics = session.send("Performance.getMetrics")["metrics"]
            cpu_seconds += [
                metric["value"] for metric in metrics if metric["name"] == "ProcessTime"
            ]
            page.close()
    print(f"CPU time of the browser's tab: {statistics.median(cpu_seconds):.2f} s")
    print(
        f"opens in {statistics.median(seconds):.2f} s (median of 5; slowest {max(seconds):.2f} s)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--out", type=Path, help="keep the page")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        output_path = args.out or Path(directory, "report.html")
        write_page(args.dataset, output_path)
        time_opening(output_path)
