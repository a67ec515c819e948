"""Output planning: which file receives the scenes, and which each visualization."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nearfar.core.errors import UsageError
from nearfar.core.files import reject_overwrite
from nearfar.core.outputs import Progress
from nearfar.formats import label_studio
from nearfar.formats.media.sources import VISUALIZATION_SUFFIX, Source, expand_sources, is_video

if TYPE_CHECKING:
    from nearfar.formats.detections.reader import Detections

_SCENES_FILE = "scenes.jsonl"
_SCENE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".tif", ".tiff", ".bmp")
_VIDEO_SUFFIX = ".mp4"
_MAX_STREAM_NAME_LENGTH = 100


@dataclass(frozen=True)
class OutputPlan:
    scenes: Path | None = None
    visualizations: Mapping[Source, Path] = field(default_factory=dict)
    """The output path of each input's visualization."""
    stale_outputs: frozenset[Path] = frozenset()
    """Inputs that an earlier run wrote into the output directory, and a shell's `*` matched."""
    journal_output: Path | None = None
    """The output beside which the journal is stored. A single image needs none."""


def create_writer(
    out: Path | None,
    like: "Detections | None" = None,
    *,
    relations: bool = True,
    inputs: Iterable[Path] = (),
    overwrite: bool = False,
    progress: Progress,
) -> Callable[..., None] | None:
    """Return a function that writes a stream of scenes to `out`, which is validated now.

    `like` holds the detections whose format `out` may reuse. Neither they nor `inputs` may be
    overwritten.
    """
    if out is None:
        return None
    # The writers import every dataset reader, which a run without a scene file does not need.
    from nearfar.formats.detections.writers import check_destination, write_detections

    reject_overwrite(out, inputs)
    check_destination(out, like, overwrite=overwrite, is_live=progress.is_live)
    return partial(
        write_detections,
        out=out,
        like=like,
        relations=relations,
        overwrite=overwrite,
        progress=progress,
    )


def exclude_outputs(sources: Sequence[str], out: str | None) -> Sequence[str]:
    """Remove the output directory from `sources`, if a shell's `*` added it and it has no input."""
    output_id = out and _get_file_id(Path(out))

    def is_output(source: str) -> bool:
        is_same = _get_file_id(Path(source)) == output_id
        return is_same and not any(isinstance(item, Path) for item in expand_sources([source]))

    return [source for source in sources if not (output_id and is_output(source))] or sources


def plan_outputs(
    out: str | None, inputs: Sequence[Source], sources: Sequence[str], maps: Sequence[Path]
) -> OutputPlan:
    """Plan every output before any work is done.

    Args:
        out: A directory, a scene file or one visualization.
        inputs: The files and streams that `sources` expand to.
        sources: The paths and patterns that the user passed.
        maps: Depth maps and masks: files, or directories of files named like the inputs.

    Raises:
        UsageError: If `out` does not suit the inputs, or an output would overwrite an input.
    """
    if out is None:
        return OutputPlan()
    if "://" in out:  # The URL is not repeated, since it may hold a password.
        raise UsageError("`out` must be a file or a directory, not a URL")
    path = Path(os.path.expanduser(out))  # noqa: PTH111 (Path's raises for an unknown user)
    suffix, option = path.suffix.lower(), f"`out={out!r}`"
    if path.is_dir() or out.endswith(("/", os.sep)) or not suffix[1:2].isalpha():
        plan = _plan_directory(path, inputs, sources)
    elif suffix in _SCENE_SUFFIXES or (suffix == ".txt" and [*map(is_video, inputs)] == [True]):
        if path.name.lower().endswith(label_studio.SUFFIX) and any(map(is_video, inputs)):
            raise UsageError("Label Studio needs images: save a video's frames as images first")
        plan = OutputPlan(scenes=path)
    elif suffix not in (*_IMAGE_SUFFIXES, _VIDEO_SUFFIX):
        raise UsageError(
            f"{option}: pass a directory (end it with / if its name has a dot), "
            "a .jsonl, .json or .csv file, a .jpg, .png or .webp image, or an .mp4"
        )
    elif len(inputs) > 1:
        raise UsageError(f"{option} is one file, for {len(inputs)} inputs: pass a directory")
    elif is_video(inputs[0]) != (suffix == _VIDEO_SUFFIX):
        raise UsageError(f"{option}: a video is drawn as .mp4, and an image as .jpg or .png")
    else:
        plan = OutputPlan(visualizations=dict.fromkeys(inputs, path))

    files = [source for source in inputs if isinstance(source, Path)]
    reject_overwrite(path, filter(Path.is_file, maps))
    reject_overwrite(path, (root / f"{file.stem}.png" for root in maps for file in files))
    ancestor = next(filter(Path.exists, (plan.scenes or path).parents), None)
    if ancestor and not ancestor.is_dir():
        raise UsageError(f"{option}: {ancestor} is a file, not a directory")
    outputs = [*filter(None, [plan.scenes]), *plan.visualizations.values()]
    if existing := [output for output in outputs if output.exists()]:
        by_id = {_get_file_id(file): file for file in files if file not in plan.stale_outputs}
        for output in existing:
            reject_overwrite(output, filter(None, [by_id.get(_get_file_id(output))]))
    if files and (len(inputs) > 1 or is_video(inputs[0])):
        return replace(plan, journal_output=outputs[0])
    return plan


def _plan_directory(
    directory: Path, inputs: Sequence[Source], sources: Sequence[str]
) -> OutputPlan:
    """Mirror the inputs' directory tree, so that inputs with the same name do not collide."""
    files, output_root = (
        [item for item in inputs if isinstance(item, Path)],
        _to_absolute(directory),
    )
    generated = [
        path
        for path in files
        if path.stem.endswith(VISUALIZATION_SUFFIX) or path.name == _SCENES_FILE
    ]
    stale = frozenset(path for path in generated if _to_absolute(path).is_relative_to(output_root))
    if len(stale) == len(inputs):
        stale = frozenset()
    absolute = {path: _to_absolute(path) for path in files if path not in stale}
    source_directories = map(_to_absolute, filter(os.path.isdir, sources))
    parents = {path.parent for path in absolute.values()}
    parents |= {path for path in source_directories if not path.is_relative_to(output_root)}
    # On Windows, inputs on two drives have no common directory.
    root = len({parent.anchor for parent in parents}) == 1 and os.path.commonpath(list(parents))
    names: dict[Source, Path]
    names = {path: full.relative_to(root or full.anchor) for path, full in absolute.items()}
    for url in (source for source in inputs if not isinstance(source, Path)):
        names[url] = Path(re.sub(r"\W+", "-", str(url)).strip("-")[:_MAX_STREAM_NAME_LENGTH])

    # Many file systems are case-insensitive.
    stem_counts = Counter(str(name.with_suffix("")).casefold() for name in names.values())
    visualizations, used_stems = {}, set()
    for source, name in names.items():
        stem = str(name.with_suffix(""))
        stem = stem if stem_counts[stem.casefold()] == 1 else str(name)
        while stem.casefold() in used_stems:
            stem += "_"
        used_stems.add(stem.casefold())
        suffix = _VIDEO_SUFFIX if is_video(source) else ".jpg"
        visualizations[source] = directory / f"{stem}{VISUALIZATION_SUFFIX}{suffix}"
    return OutputPlan(directory / _SCENES_FILE, visualizations, stale)


def _to_absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (Path's keeps "..", or follows links)


def _get_file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
