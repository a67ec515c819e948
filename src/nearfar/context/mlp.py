"""An ensemble of small MLPs in NumPy: two hidden layers and a linear skip connection."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from nearfar.context.priors import Float32Array
from nearfar.core.activations import sigmoid
from nearfar.core.boxes import FloatArray

# Cross-validated on COCO. The strong weight decay matters most, as context is a weak signal.
_HIDDEN_WIDTHS = (64, 32)
_BATCH_SIZE = 256
_EPOCHS = 5
_STEP_RANGE = (300, 4000)
_WARMUP_STEPS = 50
_LEARNING_RATE = 1e-2
_WEIGHT_DECAY = 4.0
_BETA1, _BETA2, _EPSILON = 0.9, 0.99, 1e-8
_FLUSH_BELOW = 1e-12


class Ensemble(NamedTuple):
    """MLP weights. Each array's first axis indexes the members, whose logits are averaged."""

    weight1: Float32Array
    bias1: Float32Array
    weight2: Float32Array
    bias2: Float32Array
    weight3: Float32Array
    bias3: Float32Array
    skip: Float32Array

    @staticmethod
    def get_shapes(input_count: int) -> list[tuple[int, int]]:
        hidden1, hidden2 = _HIDDEN_WIDTHS
        layers = [(input_count, hidden1), (hidden1, hidden2), (hidden2, 1)]
        return [*(shape for layer in layers for shape in (layer, (1, layer[1]))), (input_count, 1)]

    @classmethod
    def concatenate(cls, members: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*members, strict=True)))

    def __call__(self, inputs: Float32Array) -> Float32Array:
        return self.forward(inputs)[-1].mean(axis=0)[:, 0]

    def forward(self, inputs: Float32Array) -> tuple[Float32Array, Float32Array, Float32Array]:
        hidden1 = np.maximum(inputs @ self.weight1 + self.bias1, 0)
        hidden2 = np.maximum(hidden1 @ self.weight2 + self.bias2, 0)
        return hidden1, hidden2, hidden2 @ self.weight3 + self.bias3 + inputs @ self.skip

    def predict_with_attributions(self, inputs: Float32Array) -> tuple[Float32Array, Float32Array]:
        """Return the logits, and each input's attribution (gradient times input)."""
        hidden1, hidden2, logits = self.forward(inputs)
        grads = ((hidden2 > 0) * self.weight3.mT) @ self.weight2.mT * (hidden1 > 0)
        grads = (grads @ self.weight1.mT).sum(axis=0) + self.skip.sum(axis=0).T
        return logits.sum(axis=0)[:, 0] / len(logits), inputs * grads / len(logits)


def train_mlp(
    inputs: Float32Array, targets: Float32Array, weights: FloatArray, seed: int
) -> Ensemble:
    """Train one member with AdamW on cross-entropy. It starts as the identity on input 0."""
    rng = np.random.default_rng(seed)
    shapes = Ensemble.get_shapes(inputs.shape[1])
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parameters, grads, momentum, variance = np.zeros((4, ends[-1]), dtype=np.float32)
    network, gradient = (
        Ensemble(*(part.reshape(1, *shape) for part, shape in zip(parts, shapes, strict=True)))
        for parts in (np.split(parameters, ends[:-1]), np.split(grads, ends[:-1]))
    )
    decayed = (network.weight1, network.weight2, network.weight3)
    for layer in decayed:
        layer[:] = rng.normal(0, layer.shape[1] ** -0.5, layer.shape)
    network.bias3[:] = math.log(np.average(targets, weights=weights) + 1e-3)
    network.skip[0, 0] = 1

    steps = int(np.clip(_EPOCHS * len(inputs) / _BATCH_SIZE, *_STEP_RANGE))
    batches = rng.choice(len(inputs), (steps, _BATCH_SIZE), p=weights / weights.sum())
    for step, indices in enumerate(batches, 1):
        _backpropagate(network, inputs[indices], targets[indices], gradient)
        momentum += (1 - _BETA1) * (grads - momentum)
        variance += (1 - _BETA2) * (grads * grads - variance)
        rate = _LEARNING_RATE * min(step / _WARMUP_STEPS, 1) * (1 - step / steps)
        for layer in decayed:
            layer *= 1 - rate * _WEIGHT_DECAY
        parameters -= rate * momentum / (np.sqrt(variance / (1 - _BETA2**step)) + _EPSILON)
        # A dead unit's weights decay to subnormal numbers, which are slow: flush them to zero.
        if step % _WARMUP_STEPS == 0 or step == steps:
            for array in (parameters, momentum):
                array[np.abs(array) < _FLUSH_BELOW] = 0
    return network


def _backpropagate(
    network: Ensemble, inputs: Float32Array, targets: Float32Array, out: Ensemble
) -> None:
    """Write the gradient of the mean binary cross-entropy into `out`."""
    hidden1, hidden2, logits = network.forward(inputs)
    error = (sigmoid(logits) - targets[:, None]) / len(inputs)
    out.skip[:] = inputs.T @ error
    out.weight3[:], out.bias3[:] = hidden2.mT @ error, error.sum(axis=1)
    error = error * network.weight3.mT * (hidden2 > 0)
    out.weight2[:], out.bias2[:] = hidden1.mT @ error, error.sum(axis=1)
    error = error @ network.weight2.mT * (hidden1 > 0)
    out.weight1[:], out.bias1[:] = inputs.T @ error, error.sum(axis=1)
