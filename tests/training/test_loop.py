"""The loop, on a problem small enough to run many times."""

import copy
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import default_collate

from nearfar import UsageError
from nearfar.training.callbacks import PlateauCounter
from nearfar.training.loop import Run, fit_network
from nearfar.training.optimizers import Muon, orthogonalize_matrices
from nearfar.training.recipes import compute_run_identity, read_recipe
from nearfar.training.schedule import Schedule

SCHEDULE = Schedule(
    steps=30, batch=4, learning_rate=0.05, checkpoint_every_s=0, precision="f32", optimizer="muon"
)

FROZEN_SCHEDULE = Schedule(
    frozen={"steps": 6, "batch": 8},
    steps=24,
    batch=4,
    learning_rate=0.05,
    plateau={"factor": 0.5, "every": 0.07},
    average=0,
    checkpoint_every_s=0,
    precision="f32",
)


class RandomImages:
    def __init__(self, killed_at=None):
        self.killed_at = killed_at

    def __getitem__(self, index):
        if index == self.killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.rand(3, 6, 6, generator=torch.Generator().manual_seed(index))


class Autoencoder(nn.Module):
    """Has every kind of state that a resume must restore: moments, statistics and randomness."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Dropout(0.1), nn.Conv2d(8, 3, 1)
        )

    def forward(self, batch):
        return {"copy": (self.layers(batch) - batch).square().mean()}


class BackboneAndHead(nn.Module):
    """Without `statistics`, its gradient is a plain mean over the batch, however that is shared."""

    def __init__(self, statistics=False):
        super().__init__()
        torch.manual_seed(0)
        norm = nn.BatchNorm2d(8) if statistics else nn.Tanh()
        self.backbone, self.head = nn.Sequential(nn.Conv2d(3, 8, 1), norm), nn.Conv2d(8, 3, 1)

    def forward(self, batch):
        return {"copy": (self.head(self.backbone(batch)) - batch).square().mean()}


class Stopped(Exception):
    pass


def fit_with_frozen_phase(directory, stop=None, schedule=FROZEN_SCHEDULE, **options):
    """With `stop`, the network as it is when that many steps are done and saved."""
    network, steps = BackboneAndHead(**options), count()

    def stop_at_step(*_):
        if next(steps) == stop:
            raise Stopped

    with network.register_forward_pre_hook(stop_at_step), suppress(Stopped):
        return fit_network(
            network, RandomImages(), default_collate, schedule, Run(directory, "a", "cpu")
        )
    return network


def fit_autoencoder(directory, killed_at=None, identity="a", schedule=SCHEDULE):
    run = Run(directory, identity, "cpu")
    return fit_network(Autoencoder(), RandomImages(killed_at), default_collate, schedule, run)


def test_killed_run_resumes_to_identical_weights(tmp_path, capfd):
    killed = subprocess.run([sys.executable, __file__, tmp_path / "killed"], check=False)
    assert killed.returncode == -signal.SIGKILL
    resumed, uninterrupted = (
        fit_autoencoder(tmp_path / "killed"),
        fit_autoencoder(tmp_path / "uninterrupted"),
    )
    assert "resuming after step 12 of 30" in capfd.readouterr().err
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
    unseen = RandomImages()[999][None]
    assert uninterrupted(unseen)["copy"] < Autoencoder().eval()(unseen)["copy"] / 10


def test_stop_after_steps_gives_an_interim_model_and_resumes_on_the_same_schedule(tmp_path):
    stopping = SCHEDULE.model_copy(update={"stop_after_steps": 10})
    interim = fit_autoencoder(tmp_path / "stopped", schedule=stopping)
    assert json.loads((tmp_path / "stopped/log.jsonl").read_text().splitlines()[-1])["step"] == 10
    resumed, uninterrupted = (fit_autoencoder(tmp_path / name) for name in ("stopped", "other"))
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
    assert not torch.allclose(interim.layers[0].weight, resumed.layers[0].weight)


def test_orthogonalize_matrices_approximates_the_polar_factor():
    matrices = torch.randn(3, 40, 12, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    # Five iterations leave each singular value between about 0.68 and 1.2.
    in_svd_basis = u.mT @ orthogonalize_matrices(matrices, torch.float32) @ vh.mT
    singular_values = in_svd_basis.diagonal(dim1=1, dim2=2)
    assert singular_values.min() > 0.65 and singular_values.max() < 1.25
    torch.testing.assert_close(in_svd_basis, singular_values.diag_embed(), atol=1e-4, rtol=0)


def test_muon_matches_pytorch_for_matrices_and_adamw_for_the_rest():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, 16))
    expected = copy.deepcopy(ours)
    options = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        Muon([{"params": list(ours.parameters()), **options}], 0.95, torch.bfloat16),
        torch.optim.Muon(
            [layer.weight for layer in expected], adjust_lr_fn="match_rms_adamw", **options
        ),
        torch.optim.AdamW([layer.bias for layer in expected], betas=(0.9, 0.95), **options),
    ]
    for _ in range(3):
        for first, second in zip(ours.parameters(), expected.parameters(), strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), atol=4e-4, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "identity"),
    [
        ("psortnet", "92a9f2c142f9238bd4bd8221cc79ef53a4d7ea1dd0c6b3de31f913ed1bea0270"),
        ("orderer", "a2983c58636e2bddb21f08fee3225d7594a7f8fd02fab3e83844edd22dac3b7e"),
    ],
)
def test_run_identity_is_that_of_format_1_checkpoints(recipe, identity):
    for overrides in ([], ["schedule.stop_after_steps=5"]):
        assert compute_run_identity(read_recipe(recipe, overrides)[0], [Path("kitti")]) == identity


def test_frozen_backbone_keeps_weights_and_statistics(tmp_path):
    before = BackboneAndHead(statistics=True)
    frozen = fit_with_frozen_phase(tmp_path / "frozen", stop=6, statistics=True)
    torch.testing.assert_close(frozen.backbone.state_dict(), before.backbone.state_dict())
    assert not torch.allclose(frozen.head.weight, before.head.weight)
    unfrozen = fit_with_frozen_phase(tmp_path / "frozen", statistics=True)
    assert not torch.allclose(unfrozen.backbone[0].weight, before.backbone[0].weight)
    assert unfrozen.backbone[1].running_mean.abs().min() > 0


def test_learning_rate_decays_only_on_a_plateau():
    plateaus, rates = PlateauCounter(FROZEN_SCHEDULE), []
    for step, loss in enumerate([4, 4, 5, 5, 3, 3, 9, 9, 8, 8, 8, 8, 9, 9, 1, 1]):
        rates.append(FROZEN_SCHEDULE.compute_learning_rate(step, int(plateaus.stalls)) / 0.05)
        plateaus.record_loss(step, torch.tensor(float(loss)))
    assert rates[2:] == [1, 1, 0.5, 0.5, 1, 1, 1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]


def test_distributed_training_matches_single_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        "-m accelerate.commands.launch --multi_gpu --num_processes 2 --mixed_precision fp16 "
        f"--main_process_ip 127.0.0.1 --main_process_port {port}"
    )
    fit_with_frozen_phase(tmp_path / "two", stop=3)
    subprocess.run(
        [sys.executable, *launch.split(), __file__, tmp_path / "two"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        check=True,
        timeout=300,
    )
    fit_with_frozen_phase(tmp_path / "one")
    single, distributed = (
        load_file(tmp_path / name / "checkpoint.safetensors") for name in ("one", "two")
    )
    torch.testing.assert_close(distributed, single, rtol=1e-3, atol=1e-5)
    assert sorted(file.name for file in tmp_path.glob("rank*")) == ["rank0-model", "rank1-none"]


def test_resume_rejects_checkpoint_of_another_run(tmp_path):
    fit_autoencoder(tmp_path)
    with pytest.raises(UsageError, match="another recipe or other data"):
        fit_autoencoder(tmp_path, identity="b")


def test_resume_rejects_corrupt_checkpoint(tmp_path):
    (tmp_path / "checkpoint.safetensors").write_bytes(b"half a file")
    with pytest.raises(UsageError, match=r"checkpoint\.safetensors is corrupt"):
        fit_autoencoder(tmp_path)


def test_divergence_stops_the_run(tmp_path):
    with pytest.raises(UsageError, match="diverged"):
        fit_autoencoder(tmp_path, schedule=SCHEDULE.model_copy(update={"learning_rate": 1e30}))


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    if rank := os.environ.get("RANK"):
        (
            directory.parent
            / f"rank{rank}-{'model' if fit_with_frozen_phase(directory) else 'none'}"
        ).touch()
    else:
        fit_autoencoder(directory, killed_at=50)
