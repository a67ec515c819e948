"""The training loop of every model.

All randomness depends only on the seed and on the index of the sample or step, so a resumed run
equals an uninterrupted one, for any number of data loader workers.
"""

import copy
import os
import time
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, send_to_device
from torch import nn
from torch.utils.data import DataLoader, Dataset

from nearfar.backends.networks.devices import find_device, supports_bf16
from nearfar.core.errors import UsageError
from nearfar.training.callbacks import BackboneFreezer, PlateauCounter
from nearfar.training.checkpoint import CHECKPOINT, Checkpoint
from nearfar.training.optimizers import build_optimizer
from nearfar.training.progress import TrainingProgress
from nearfar.training.schedule import Schedule

ModuleType = TypeVar("ModuleType", bound=nn.Module)
# Without a warmup, a slow EMA would mostly hold the initial weights.
_EMA_WARMUP_STEPS = 10
_MAX_WORKERS, _RESERVED_CORES = 32, 2


@dataclass(frozen=True)
class Run:
    """Where a recipe is trained, and on which hardware."""

    directory: Path
    identity: str
    """A digest of the recipe and of the datasets' names."""
    device: str = "auto"
    threads: int | None = None
    digests: Mapping[str, str] = field(default_factory=dict)
    """What else must match to resume, if the checkpoint has it."""


def fit_network(
    objective: ModuleType,
    samples: Dataset[Any],
    collate: Callable[[list[Any]], Any],
    schedule: Schedule,
    run: Run,
    validate: Callable[[ModuleType], dict[str, float]] | None = None,
) -> ModuleType | None:
    """Train `objective`, resuming from the run's checkpoint if there is one.

    Args:
        objective: A module that maps a batch to its named losses, with the model as `network`.
        samples: `samples[n]` is the run's n-th sample, for any n. Its length, if any, is an epoch.
        validate: Computes metrics of the EMA weights, every `validate_every_s` and at the end.

    Returns:
        The EMA of `objective` in evaluation mode; None in all processes but the first.
    """
    device = find_device(run.device)
    schedule = _resolve_epochs(schedule, samples)
    ddp_options = DistributedDataParallelKwargs(find_unused_parameters=bool(schedule.frozen))
    # The recipe sets the precision. One from Accelerate's own config would scale the gradients.
    accelerator = Accelerator(
        cpu=device.type == "cpu", mixed_precision="no", kwargs_handlers=[ddp_options]
    )
    is_distributed, is_main = accelerator.num_processes > 1, accelerator.is_main_process
    device = accelerator.device if is_distributed else device
    bf16 = schedule.precision == "bf16" or (schedule.precision == "auto" and supports_bf16(device))
    torch.backends.cudnn.benchmark = True

    objective.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    ema = copy.deepcopy(objective).requires_grad_(False).eval()
    optimizer = build_optimizer(objective, schedule, device)
    freezer, plateaus = BackboneFreezer(objective), PlateauCounter(schedule)
    modules: dict[str, nn.Module] = {"weights": objective, "average": ema}
    if schedule.plateau:
        modules["plateaus"] = plateaus
    path = run.directory / CHECKPOINT
    checkpoint = Checkpoint(path, run.identity, run.digests, modules, optimizer)
    first_step = checkpoint.restore_state()
    if schedule.compile:
        objective.get_submodule("network").compile(dynamic=False)
    parameters = list(objective.parameters())
    wrapped = accelerator.prepare(objective) if is_distributed else objective
    # Collected only now, since `prepare` moves the weights.
    ema_tensors, live_tensors = _get_float_tensors(ema), _get_float_tensors(objective)
    loader = _build_loader(samples, collate, schedule, first_step, accelerator, device, run.threads)

    save_time = validation_time = time.monotonic()
    with TrainingProgress(run.directory, first_step, schedule.total_steps, is_main) as progress:
        for step, batch in enumerate(loader, first_step):
            torch.manual_seed(hash((schedule.seed, step, accelerator.process_index)))
            freezer.set_frozen(step < schedule.frozen_steps)
            learning_rate = schedule.compute_learning_rate(step, int(plateaus.stalls))
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group["lr_scale"]
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                losses = wrapped(send_to_device(batch, device, non_blocking=True))
            loss: Any = sum(losses.values())
            accelerator.backward(loss)
            plateaus.record_loss(step, loss)
            nn.utils.clip_grad_norm_(parameters, schedule.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
            decay = min(schedule.average, (step + 1) / (step + _EMA_WARMUP_STEPS))
            torch._foreach_lerp_(ema_tensors, live_tensors, 1 - decay)

            now, is_last, metrics = time.monotonic(), step + 1 == schedule.end_step, {}
            should_validate = is_last or now - validation_time >= schedule.validate_every_s
            if validate and is_main and should_validate:
                metrics, validation_time = validate(ema), time.monotonic()
            should_save = is_last or now - save_time >= schedule.checkpoint_every_s
            progress.record_step(losses, metrics, flush=should_save)
            if is_main and should_save:
                checkpoint.save_state(step + 1)
                save_time = time.monotonic()
    accelerator.wait_for_everyone()
    return ema if is_main else None


def _resolve_epochs(schedule: Schedule, samples: Dataset[Any]) -> Schedule:
    if isinstance(samples, Sized):
        return schedule.resolve_epochs(len(samples))
    if schedule.epochs or (schedule.frozen and schedule.frozen.epochs):
        raise UsageError("schedule: this kind of model counts steps, not epochs")
    return schedule


def _get_float_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]


def _build_loader(
    samples: Dataset[Any],
    collate: Callable[[list[Any]], Any],
    schedule: Schedule,
    first_step: int,
    accelerator: Accelerator,
    device: torch.device,
    threads: int | None,
) -> DataLoader[Any]:
    process_count, count_before = accelerator.num_processes, schedule.count_samples_before
    for size in (schedule.batch, (schedule.frozen or schedule).batch):
        if size % process_count:
            raise UsageError(f"schedule.batch={size} is not divisible by {process_count} processes")
    batch_indices: Any = (
        range(count_before(step) + accelerator.process_index, count_before(step + 1), process_count)
        for step in range(first_step, schedule.end_step)
    )
    # On a CPU the network uses every core, and workers would only compete with it.
    core_count = threads or (os.cpu_count() or 1) // process_count
    on_cpu = device.type == "cpu"
    return DataLoader(
        samples,
        batch_sampler=batch_indices,
        collate_fn=collate,
        num_workers=0 if on_cpu else min(max(core_count - _RESERVED_CORES, 1), _MAX_WORKERS),
        pin_memory=not on_cpu,
    )
