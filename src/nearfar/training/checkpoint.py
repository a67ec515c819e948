"""The complete state of a training run, in one safetensors file that is replaced atomically."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.optim import Optimizer

from nearfar.core.errors import UsageError
from nearfar.core.files import write_atomic

CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    identity: str
    """Identifies the recipe and the data, so that no other run is resumed by mistake."""
    digests: Mapping[str, str]
    """Further digests, by metadata key. An older checkpoint may lack any of them."""
    modules: Mapping[str, nn.Module]
    optimizer: Optimizer

    def save_state(self, step: int) -> None:
        parts = {name: module.state_dict() for name, module in self.modules.items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            parts[f"optimizer{index}"] = moments
        tensors = {
            f"{part}/{name}": tensor.detach().cpu().contiguous().clone()
            for part, state in parts.items()
            for name, tensor in state.items()
            if isinstance(tensor, Tensor)  # An optimizer recomputes the rest.
        }
        metadata = {"format": "1", "run": self.identity, "step": str(step), **self.digests}
        write_atomic(self.path, save(tensors, metadata))

    def restore_state(self) -> int:
        """Load the saved state, if there is one, and return its step count."""
        if not self.path.exists():
            return 0
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        try:
            with safe_open(self.path, "pt") as file:
                metadata = file.metadata() or {}
                for key in file.keys():  # noqa: SIM118
                    part, _, name = key.partition("/")
                    parts[part][name] = file.get_tensor(key)
        except SafetensorError as error:
            raise UsageError(f"{self.path} is corrupt: {error}") from None
        has_changed = any(metadata.get(key, value) != value for key, value in self.digests.items())
        if has_changed or metadata.get("run") != self.identity:
            raise UsageError(
                f"{self.path} is from a run with another recipe or other data: "
                "choose another `out`, or delete it to start again"
            )
        for name, module in self.modules.items():
            module.load_state_dict(parts.pop(name))
        state = {int(part.removeprefix("optimizer")): moments for part, moments in parts.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        # Loading keeps the file's layout, and the fused update needs each parameter's own.
        for parameter, moments in self.optimizer.state.items():
            for name, moment in moments.items():
                if moment.dim():
                    moments[name] = parameter.detach().clone().copy_(moment)
        return int(metadata["step"])
