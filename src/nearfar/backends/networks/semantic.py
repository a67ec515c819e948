"""GMC's semantic context fusion (SCF) as a weight parametrization, which folds away after training.

The attribute names of these modules are tensor names in checkpoints.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

_HIDDEN_WIDTH = 256
_NEGATIVE_SLOPE = 0.2


class ClassGraph(NamedTuple):
    """A graph of N classes, the detector's own first."""

    words: Tensor
    """(N, d) word vectors."""
    adjacency: Tensor
    """(N, N)"""


class SemanticSpace(nn.Module):
    """A two-layer graph convolutional network from word vectors to (N, width) class embeddings."""

    words: Tensor
    adjacency: Tensor

    def __init__(self, graph: ClassGraph, width: int):
        super().__init__()
        self.register_buffer("words", F.normalize(graph.words.float()))
        self.register_buffer("adjacency", graph.adjacency.float())
        self.first = nn.Linear(graph.words.shape[1], _HIDDEN_WIDTH, bias=False)
        self.second = nn.Linear(_HIDDEN_WIDTH, width, bias=False)

    def forward(self) -> Tensor:
        hidden = F.leaky_relu(self.adjacency @ self.first(self.words), _NEGATIVE_SLOPE)
        return self.adjacency @ self.second(hidden)


def fuse_classifier(
    layer: nn.Module,
    graph: ClassGraph,
    classes: int,
    *,
    first: int = 0,
    has_enlarged: bool = False,
) -> None:
    """Use the class embeddings as the weights of a linear or 1×1 convolution layer (equation 3).

    The rows of the `classes` start at index `first`. With `has_enlarged`, the enlarged-box classes
    follow, each with its class's embedding plus a learned residual.
    Other rows, such as the background's, remain ordinary parameters.
    """
    weight = layer.get_parameter("weight")
    selection = torch.zeros(len(weight), len(graph.words))
    for start in range(first, first + (1 + has_enlarged) * classes, classes):
        selection[start : start + classes, :classes] = torch.eye(classes)
    mask = torch.ones(len(weight), 1)
    mask[first : first + classes] = 0
    space = SemanticSpace(graph, weight.shape[1])
    parametrize.register_parametrization(layer, "weight", _ClassWeights(space, selection, mask))


def fuse_projection(layer: nn.Module, graph: ClassGraph) -> None:
    """Add a zero-initialized residual to `layer`, from its output's similarity to each class."""
    space = SemanticSpace(graph, len(layer.get_parameter("weight")))
    parametrize.register_parametrization(layer, "weight", _Residual(space))


def fold_fusion(network: nn.Module) -> None:
    """Replace each parametrized weight by its value, restoring the original layer types."""
    for layer in list(network.modules()):
        if parametrize.is_parametrized(layer, "weight"):
            # `remove_parametrizations` would modify the layer's class, which copies of it share.
            original_type = parametrize.type_before_parametrizations(layer)
            weight = layer.weight.detach().clone()  # type: ignore[operator]
            del layer.parametrizations
            layer.__class__ = original_type
            layer.weight = nn.Parameter(weight)


class _ClassWeights(nn.Module):
    sources: Tensor
    """(rows, N) selects each row's class embedding."""
    own: Tensor
    """(rows, 1) is 1 where the layer's original weight is added."""

    def __init__(self, space: SemanticSpace, selection: Tensor, mask: Tensor):
        super().__init__()
        self.space = space
        self.register_buffer("sources", selection)
        self.register_buffer("own", mask)

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            return (self.sources @ self.space() + self.own * weight.flatten(1)).view(weight.shape)


class _Residual(nn.Module):
    def __init__(self, space: SemanticSpace):
        super().__init__()
        self.space = space
        self.back = nn.Parameter(torch.zeros(space.second.out_features, len(space.words)))

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            # Normalized rows make the residual's learning rate independent of embedding scale.
            residual = self.back @ F.normalize(self.space()) @ weight.flatten(1)
            return weight + residual.view(weight.shape)
