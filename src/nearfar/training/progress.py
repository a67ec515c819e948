"""The progress bar of a training run, and its log of losses and validation metrics."""

import math
import os
import sys
import time
from pathlib import Path
from typing import Self

import orjson
import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from torch import Tensor

from nearfar.core.errors import UsageError
from nearfar.core.text import to_printable

LOG = "log.jsonl"
_STEPS_PER_LOG_LINE = 50
_LINES_WITHOUT_A_TERMINAL = 20


def log_message(message: str) -> None:
    """Print to standard error, in the first training process only."""
    if os.environ.get("RANK", "0") == "0":
        print("\n".join(map(to_printable, message.split("\n"))), file=sys.stderr)


class TrainingProgress:
    """Averages losses over several steps, since reading each one would stall a GPU."""

    def __init__(self, output_directory: Path, step: int, total_steps: int, visible: bool):
        self._log_path, self._visible = output_directory / LOG, visible
        self._step, self._total_steps = step, total_steps
        self._pending: list[dict[str, Tensor]] = []
        self._start_time, self._printed_step = time.monotonic(), -math.inf
        console = Console(stderr=True)
        self._bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[losses]}"),
            console=console,
            disable=not (visible and console.is_terminal),
        )
        self._task = self._bar.add_task("training", total=total_steps, completed=step, losses="")

    def __enter__(self) -> Self:
        self._log_path.parent.mkdir(parents=True, exist_ok=True)
        if self._step and self._visible:
            self._bar.console.print(f"resuming after step {self._step} of {self._total_steps}")
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def record_step(
        self, losses: dict[str, Tensor], validation: dict[str, float], *, flush: bool
    ) -> None:
        """Count one step. A non-finite loss ends the run before its checkpoint is saved."""
        self._step += 1
        self._pending.append({name: loss.detach() for name, loss in losses.items()})
        self._bar.advance(self._task)
        if not (flush or validation or self._step % _STEPS_PER_LOG_LINE == 0):
            return
        means = {
            name: round(torch.stack([step[name] for step in self._pending]).mean().item(), 5)
            for name in losses
        }
        self._pending.clear()
        if not math.isfinite(sum(means.values())):
            raise UsageError(f"training diverged by step {self._step}: lower the learning_rate")
        if self._visible:
            self._write_line(means, validation)

    def _write_line(self, means: dict[str, float], validation: dict[str, float]) -> None:
        seconds = round(time.monotonic() - self._start_time, 1)
        entry = {"step": self._step, "seconds": seconds, **means, **validation}
        with self._log_path.open("ab") as log:
            log.write(orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE))
        self._bar.update(self._task, losses=_format_values(means))
        is_due = self._step - self._printed_step >= self._total_steps / _LINES_WITHOUT_A_TERMINAL
        if validation or (self._bar.disable and is_due):
            values = _format_values(means | validation)
            line = f"step {self._step}/{self._total_steps}  {seconds:.0f} s  {values}"
            self._bar.console.print(line, soft_wrap=True, markup=False)
            self._printed_step = self._step


def _format_values(values: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.3f}" for name, value in values.items())
