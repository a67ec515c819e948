"""The base of all reports, and the report of scenes."""

from base64 import b64encode
from collections.abc import Iterable
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nearfar.core.errors import UsageError
from nearfar.core.files import reject_overwrite
from nearfar.core.outputs import Progress, check_outputs, write_output
from nearfar.core.scene import Scene
from nearfar.display.report.gallery import Gallery, encode_json, remove_directories
from nearfar.display.report.scene_data import build_scene_data, truncate_text
from nearfar.display.style import format_metric
from nearfar.formats.media.images import ImageLike

_MAX_ERRORS, _MAX_ERROR_LENGTH = 100, 600
_SCRIPTS = ("elements.js", "plan.js", "scene.js", "gallery.js")


class Page:
    """An output path, a gallery of scenes, and the inputs that failed."""

    def __init__(
        self,
        path: str | PathLike[str],
        inputs: Iterable[Path] = (),
        *,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> None:
        self.path, self._overwrite, self._progress = Path(path).expanduser(), overwrite, progress
        self._gallery, self._error_count = Gallery(), 0
        self._errors: list[str] = []
        if self.path.suffix.lower() not in (".html", ".htm") or self.path.is_dir():
            raise UsageError(f"the report {path} must be a file that ends in .html")
        parent = next(directory for directory in self.path.absolute().parents if directory.exists())
        if not parent.is_dir():
            raise UsageError(f"the report {path}: {parent} is a file, not a directory")
        reject_overwrite(self.path, inputs)
        if not (progress and progress.is_live):
            check_outputs([self.path], overwrite=overwrite)

    def add_error(self, error: object) -> None:
        """List `error`, an exception or a message, among the failures, without absolute paths."""
        self._error_count += 1
        if len(self._errors) < _MAX_ERRORS:
            self._errors.append(truncate_text(remove_directories(str(error)), _MAX_ERROR_LENGTH))

    def _write_page(self, template: str, *, by_priority: bool, **content: Any) -> None:
        directory = files(__package__) / "page"
        script = "\n".join((directory / name).read_text("utf-8") for name in _SCRIPTS)
        environment = Environment(
            loader=PackageLoader(__package__, "page"), autoescape=True, undefined=StrictUndefined
        )
        environment.filters |= {"truncate_text": truncate_text, "format_metric": format_metric}
        scenes = self._gallery.build_scenes(by_priority=by_priority)
        page = environment.get_template(template).render(
            scene_data=encode_json(scenes),
            shown_count=len(scenes),
            scene_count=self._gallery.scene_count,
            errors=self._errors,
            error_count=self._error_count,
            script=script,
            script_hash=b64encode(sha256(script.encode()).digest()).decode(),
            version=version("nearfar"),
            **content,
        )
        progress = self._progress or Progress(
            done_count=self._gallery.scene_count, failed_count=self._error_count
        )
        with write_output(self.path, overwrite=self._overwrite, progress=progress) as path:
            path.write_bytes(page.encode())


class Report(Page):
    """A self-contained HTML page of scenes.

    Memory and file size are bounded: of more scenes than fit, it keeps an even sample, in order.

    Args:
        path: The HTML file to write.
        inputs: Files that `path` must not overwrite.
        overwrite: Whether to replace a file that nearfar did not write, or that was edited.
        progress: A `Batch`'s `progress`, so that an interrupted run keeps an earlier report.

    Raises:
        UsageError: `path` is not an .html file, lies under a file, or must not be replaced.

    Example:
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as directory:
        ...     report = Report(f"{directory}/scenes.html")
        ...     report.add(Scene.of([[40, 30, 90, 110]], ["person"], width=160, height=120))
        ...     report.write()
        ...     "1 scene" in report.path.read_text("utf-8")
        True
    """

    def add(self, scene: Scene, picture: ImageLike | None = None) -> None:
        """Add a scene.

        Args:
            scene: The objects to show.
            picture: Its image or a downscaled copy. Defaults to the file at `scene.source`.
                If it is unreadable or of another aspect ratio, the background is gray.

        Example:
            >>> Report("scenes.html").add(Scene.of([[4, 3, 9, 9]], ["car"], width=16, height=12))
        """
        # With bit-reversed indices, any number of top priorities is evenly spaced.
        priority = -int(f"{self._gallery.scene_count:048b}"[::-1], 2)
        self._gallery.add_scene((priority,), scene, picture, partial(build_scene_data, scene))

    def write(self) -> None:
        """Write the page to `path` atomically.

        Example:
            >>> Report("scenes.html").write()  # doctest: +SKIP
        """
        self._write_page("scenes.html", by_priority=False)
