"""The orderer's set network, a transformer over boxes, written once for NumPy and PyTorch.

Attention blocks alternate with geometry stages. In each geometry stage, the network predicts the
camera's roll, each object's depth from its size, and a weight for each. The boxes are rotated
upright, a ground plane is fitted to their bottom edges, and the next block receives each object's
residual to that plane.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nearfar.ordering.features import OBJECT_FEATURES, PAIR_FEATURES, NetworkInputs, select_keys

Array = Any
HEAD_COUNT = 4
GEOMETRY_STAGES = 2
"""One geometry stage follows each of the first blocks."""
_BOX_FEATURES = 11
_GROUND_FEATURES = 7
_OBJECT_OUTPUTS = 4
_SCENE_OUTPUTS = 7
_PAIR_WIDTH = 16
_LAYER_NORM_EPSILON, _MASK_PENALTY, _ATTENTION_SCALE = 1e-5, 1e4, 4
# The keys under which model directories and checkpoints store the weights.
_QKV, _ATTENTION_OUT, _MLP_IN, _MLP_OUT = "ask", "merge", "widen", "narrow"
GEOMETRY_HEAD, _GEOMETRY_EMBED = "propose", "observe"
DEPTH_HEAD, PAIR_HEAD = "answer", "pair_verdict"


class DepthEstimate(NamedTuple):
    log_depth: Array
    """(B, N) the log of the depth in meters."""
    relative_std: Array
    """(B, N) of `log_depth`, excluding the scale error that the whole scene shares."""
    absolute_std: Array
    """(B, N) of `log_depth`, including the scale error."""
    auxiliary: list[tuple[Array, Array]]
    """Each geometry stage's `log_depth` and (B,) roll in radians, for auxiliary losses."""


class NumPyOperations:
    """The operations whose API differs between NumPy and PyTorch. The rest come from `xp`."""

    xp: Any = np

    def linear(self, x: Array, weight: Array, bias: Array) -> Array:
        return x @ weight + bias

    def layer_norm(self, x: Array) -> Array:
        x = x - x.sum(-1, keepdims=True) / x.shape[-1]
        return x / np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + _LAYER_NORM_EPSILON)

    def relu(self, x: Array) -> Array:
        return np.maximum(x, 0)

    def clip(self, x: Array, low: float, high: float) -> Array:
        return np.minimum(np.maximum(x, low), high)

    def split_qkv(self, x: Array) -> tuple[Array, ...]:
        return x[:, :HEAD_COUNT], x[:, HEAD_COUNT:-HEAD_COUNT], x[:, -HEAD_COUNT:]

    def attend(self, scores: Array, values: Array) -> Array:
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights @ values / weights.sum(-1, keepdims=True)

    def solve_ridge(self, rows: Array, targets: Array, ridge: Array) -> Array:
        """Return the (B, 3, 1) ridge solution, solved in float64: one box is nearly singular."""
        rows = rows.astype(np.float64)
        normal = rows.mT @ rows + ridge * np.eye(3)
        return np.linalg.solve(normal, rows.mT @ targets).astype(np.float32)


def get_layer_shapes(width: int, blocks: int) -> dict[str, tuple[int, int]]:
    """Return the input and output width of each linear layer, by stored name."""
    shapes = {
        "embed": (OBJECT_FEATURES + _BOX_FEATURES + _PAIR_WIDTH, width),
        DEPTH_HEAD: (width, 3 + 2 * _PAIR_WIDTH),
    }
    for block in range(blocks):
        shapes[f"{_QKV}{block}"] = (width, 3 * width)
        shapes[f"{_ATTENTION_OUT}{block}"] = (width, width)
        shapes[f"{_MLP_IN}{block}"] = (width, 2 * width)
        shapes[f"{_MLP_OUT}{block}"] = (2 * width, width)
    for stage in range(GEOMETRY_STAGES):
        shapes[f"{GEOMETRY_HEAD}{stage}"] = (width, _OBJECT_OUTPUTS + _SCENE_OUTPUTS)
        shapes[f"{_GEOMETRY_EMBED}{stage}"] = (_BOX_FEATURES + _GROUND_FEATURES, width)
    return shapes


def get_table_shapes(
    width: int, blocks: int, classes: int, groups: int
) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the embeddings and pair weights, by stored name."""
    return {
        "classes": (classes, width),
        "groups": (groups, width),
        "pair_embed": (_PAIR_WIDTH, PAIR_FEATURES),
        "pair_attention": (blocks, HEAD_COUNT, _PAIR_WIDTH),
        "pair_compare": (_PAIR_WIDTH, _PAIR_WIDTH),
        "pair_gap": (_PAIR_WIDTH, 1, 1),
        PAIR_HEAD: (2, _PAIR_WIDTH),
    }


class SetNetwork:
    def __init__(self, weights: Mapping[str, Array], operations: NumPyOperations):
        self._weights, self._ops = weights, operations

    def __call__(self, inputs: NetworkInputs) -> DepthEstimate:
        """Estimate each object's log depth and its standard deviations."""
        xp, weights = self._ops.xp, self._weights
        batch, _, count, key_count = inputs.pairs.shape
        pairs = weights["pair_embed"] @ inputs.pairs.reshape(batch, -1, count * key_count)
        pairs = self._ops.relu(pairs)
        valid = inputs.pairs[:, -1]
        pair_weights = valid / (valid.sum(-1)[..., None] + 1)
        pooled = (pairs.reshape(batch, -1, count, key_count) * pair_weights[:, None]).sum(-1).mT
        boxes = self._encode_boxes(inputs.centers, inputs.sizes, inputs)
        tokens = self._apply_layer("embed", xp.concatenate([inputs.objects, pooled, *boxes], -1))
        tokens = tokens + weights["classes"][inputs.class_ids] + weights["groups"][inputs.groups]

        mask = (inputs.present[:, None, select_keys(count)].mT - 1) * _MASK_PENALTY
        auxiliary = []
        for block, bias_weights in enumerate(weights["pair_attention"]):
            bias = (bias_weights @ pairs).reshape(batch, HEAD_COUNT, count, key_count) + mask
            tokens = self._apply_block(block, tokens, bias)
            if block < GEOMETRY_STAGES:
                geometry = self._apply_layer(
                    f"{GEOMETRY_HEAD}{block}", self._ops.layer_norm(tokens)
                )
                features, log_depth, roll = self._fit_ground_plane(geometry, inputs)
                tokens = tokens + self._apply_layer(f"{_GEOMETRY_EMBED}{block}", features)
                auxiliary.append((log_depth[..., 0] + inputs.log_reference_m, roll[:, 0, 0]))

        output = self._apply_layer(DEPTH_HEAD, self._ops.layer_norm(tokens))
        stds = xp.exp(xp.tanh(output[..., 1:3] / 2) * 3 - 2)
        log_depth = auxiliary[-1][0] + output[..., 0] / 2
        shift = self._refine_pairwise(log_depth, output[..., 3:].mT, pairs, valid, pair_weights)
        return DepthEstimate(log_depth + shift, stds[..., 0], stds[..., 1], auxiliary)

    def _refine_pairwise(
        self, log_depth: Array, embeddings: Array, pairs: Array, valid: Array, pair_weights: Array
    ) -> Array:
        """Return a pairwise correction of `log_depth`: toward neighbors in depth, or past them."""
        xp, weights = self._ops.xp, self._weights
        batch, count, key_count = pair_weights.shape
        key_indices = select_keys(count)
        gaps = log_depth[:, None, key_indices] - log_depth[..., None]
        hidden = (weights["pair_compare"] @ pairs).reshape(batch, -1, count, key_count)
        hidden = hidden + embeddings[:, :_PAIR_WIDTH, :, None]
        hidden = hidden + embeddings[:, _PAIR_WIDTH:, None, key_indices]
        hidden = self._ops.relu(hidden + weights["pair_gap"] * xp.tanh(gaps * 8)[:, None])
        logits = weights[PAIR_HEAD] @ hidden.reshape(batch, -1, count * key_count)
        logits = logits.reshape(batch, 2, count, key_count)
        attraction = (xp.tanh(logits[:, 0] - 1.5) + 1) / (2 + gaps * gaps * 8) * valid
        offset = (logits[:, 1] * pair_weights).sum(-1) / 5
        return (attraction * gaps).sum(-1) / (attraction.sum(-1) + 1) + offset

    def _apply_layer(self, name: str, x: Array) -> Array:
        return self._ops.linear(x, self._weights[f"{name}_weight"], self._weights[f"{name}_bias"])

    def _apply_block(self, block: int, tokens: Array, bias: Array) -> Array:
        ops = self._ops
        batch, count, width = tokens.shape
        qkv = self._apply_layer(f"{_QKV}{block}", ops.layer_norm(tokens))
        qkv = qkv.reshape(batch, count, 3 * HEAD_COUNT, width // HEAD_COUNT).swapaxes(1, 2)
        queries, keys, values = ops.split_qkv(qkv)
        keys, values = keys[:, :, select_keys(count)], values[:, :, select_keys(count)]
        attended = ops.attend(queries @ keys.mT / _ATTENTION_SCALE + bias, values)
        attended = attended.swapaxes(1, 2).reshape(tokens.shape)
        tokens = tokens + self._apply_layer(f"{_ATTENTION_OUT}{block}", attended)
        hidden = ops.relu(self._apply_layer(f"{_MLP_IN}{block}", ops.layer_norm(tokens)))
        return tokens + self._apply_layer(f"{_MLP_OUT}{block}", hidden)

    def _fit_ground_plane(self, geometry: Array, inputs: NetworkInputs) -> tuple[Array, ...]:
        """Return the next block's features, the (B, N, 1) log depth and the (B, 1, 1) roll."""
        xp, present = self._ops.xp, inputs.present
        per_object = xp.tanh(geometry[..., :_OBJECT_OUTPUTS] / 4)
        per_scene = (present.mT @ geometry[..., _OBJECT_OUTPUTS:]) / present.sum(1)[:, None]
        per_scene = xp.tanh(per_scene / 4)
        roll = per_scene[..., 0:1] * 0.7
        centers, sizes = self._remove_roll(roll, per_scene[..., 1:2] * 2 + 0.6, inputs)
        size_depth = inputs.log_height - xp.log(sizes[..., 1:]) + per_object[..., 0:1] * 3

        # On a plane, inverse depth is linear in image coordinates: 1/z = a + bx + cy. Fit it as a
        # correction to the predicted plane, minimizing relative errors with predicted weights.
        bottoms = centers[..., 1:] + sizes[..., 1:] / 2
        design = xp.concatenate([present, centers[..., :1], bottoms], -1) * xp.exp(size_depth)
        horizon = per_scene[..., 2:4] * 4
        prior_plane = xp.concatenate([horizon[..., :1], 0 * roll, horizon[..., 1:] + 1], -1).mT
        weights = xp.exp(per_object[..., 1:2] * 6 + 1.5) * present
        ridge = xp.exp(per_scene[..., 4:7] * 10 + 2)
        residuals = (1 - design @ prior_plane) * weights
        plane = prior_plane + self._ops.solve_ridge(design * weights, residuals, ridge)
        log_ratio = xp.log(self._ops.clip(design @ plane, 0.2, 5))
        log_depth = size_depth - log_ratio * (per_object[..., 2:3] + 0.5) + per_object[..., 3:4] * 2

        plane_norm = xp.sqrt(plane.mT @ plane + 1e-6)
        scene = xp.concatenate([plane.mT / plane_norm * 3, xp.log(plane_norm) * 2, roll * 5], -1)
        ground = [scene * present, xp.tanh(log_ratio * 4) * 2, log_depth - 2]
        features = xp.concatenate([*self._encode_boxes(centers, sizes, inputs), *ground], -1)
        return features, log_depth, roll

    def _remove_roll(self, roll: Array, squareness: Array, inputs: NetworkInputs) -> list[Array]:
        """Return centers and sizes with `roll` removed.

        Rotation enlarges the box of a square object more than that of a round one: `squareness` is
        1 for the former and 0 for the latter.
        """
        xp, sizes = self._ops.xp, inputs.sizes
        cos, sin = xp.cos(roll), xp.sin(roll)
        rotation = xp.concatenate([cos, -sin, sin, cos], -1).reshape(-1, 2, 2)
        cross = xp.abs(sin) * self._ops.clip(squareness, 0, 1.05)
        inverse = xp.concatenate([cos, -cross, -cross, cos], -1).reshape(-1, 2, 2)
        upright = sizes @ (inverse / (cos * cos - cross * cross))
        return [inputs.centers @ rotation, xp.maximum(upright, sizes / 4)]

    def _encode_boxes(self, centers: Array, sizes: Array, inputs: NetworkInputs) -> list[Array]:
        xp = self._ops.xp
        log_sizes, half = xp.log(sizes), sizes / 2
        margins = (inputs.half_size - xp.abs(centers) - half) * 25
        bottoms = centers[..., 1:] + half[..., 1:]
        return [
            xp.arcsinh(centers * 4),
            log_sizes + 2,
            xp.tanh(margins),
            (log_sizes[..., :1] - log_sizes[..., 1:]) * 2,
            xp.arcsinh(bottoms * 10),
            xp.arcsinh(bottoms / half[..., 1:]),
            xp.arcsinh((centers[..., 1:] - half[..., 1:]) * 30) / 2,
            inputs.log_height - log_sizes[..., 1:] - 2,
        ]
