"""The parts of a context config that apply in training: local context and semantic fusion."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PrivateAttr, model_validator

from nearfar.backends.hub.embeddings import load_embeddings
from nearfar.backends.networks.semantic import ClassGraph
from nearfar.context import config as configs
from nearfar.context.semantic import SemanticFusion
from nearfar.core.annotations import Dataset
from nearfar.core.config import Settings
from nearfar.core.errors import UsageError, suggest_name
from nearfar.core.local_context import LocalContext


class TrainingContext(Settings):
    """A recipe's `context`: a config's file, a preset's name, or an inline config."""

    local: LocalContext | None = None
    semantic: SemanticFusion | None = None

    _config: configs.ContextConfig | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _from_config(cls, value: Any, build: Any) -> Any:
        if not isinstance(value, str | dict) or not value:
            return build({} if value is None else value)
        if isinstance(value, str):
            config = configs.read_config(value)
        else:
            config = configs.parse_config(value, "")
        local = config.local and config.local.map_names(config.get_members)
        semantic = config.semantic
        if semantic and isinstance(value, str) and value not in configs.PRESETS:
            vectors_path = configs.get_config_path(value).parent / semantic.vectors
            if vectors_path.exists():
                semantic = semantic.model_copy(update={"vectors": str(vectors_path)})
        context = build({"local": local, "semantic": semantic})
        context._config = config
        return context

    def validate_classes(self, classes: Sequence[str], labeled: Sequence[str]) -> None:
        """`classes` are the detector's, and `labeled` the data's."""
        if (config := self._config) and config.local:
            config.local.check_classes(config.get_members, classes, "context")
        if semantic := self.semantic:
            for key, valid in (("classes", labeled), ("words", [*classes, *labeled])):
                for name in getattr(semantic, key):
                    if name not in valid:
                        hint = suggest_name(name, valid)
                        raise UsageError(f"context: semantic.{key}: unknown class {name!r}{hint}")

    def build_graph(self, classes: Sequence[str], datasets: Sequence[Dataset]) -> ClassGraph | None:
        if (semantic := self.semantic) is None:
            return None
        nodes = list(dict.fromkeys([*classes, *semantic.classes]))
        phrases = [semantic.words.get(name, name) for name in nodes]
        words = load_embeddings(phrases, semantic.vectors)
        # The graph network could never tell two such classes apart.
        name_by_vector: dict[bytes, str] = {}
        for name, vector in zip(nodes, words, strict=True):
            if (other := name_by_vector.setdefault(vector.tobytes(), name)) != name:
                raise UsageError(
                    f"{other!r} and {name!r} have the same word vector: "
                    "give one of them other words under semantic.words"
                )
        scenes = (image.scene for dataset in datasets for image in dataset.images)
        adjacency = semantic.build_adjacency(scenes, nodes)
        return ClassGraph(torch.tensor(words), torch.tensor(adjacency))
