import numpy as np
import pytest

from nearfar import Tolerance, UsageError
from nearfar.core.relations import Relation, assign_layers, compute_confidence, compute_relations

PAPER = Tolerance(1.5, "")
METERS, RATIO = Tolerance(2.5, "m"), Tolerance(10, "%")


@pytest.mark.parametrize(
    ("subject", "other", "relation", "expected_confidence"),
    [
        (2.0, 2.0, "same_depth", 1),
        (2.0, 2.6, "same_depth", 0.6),
        (3.5, 2.0, "same_depth", 0),
        (2.0, 3.6, "in_front_of", 0.16),
        (7.0, 2.0, "behind", 0.5),
        (-4.0, 6.0, "in_front_of", 1),
        (40.0, 2.0, "behind", 1),
    ],
)
def test_relate_and_confidence_match_equations_12_and_13(
    subject, other, relation, expected_confidence
):
    order = np.array([subject, other])
    assert compute_relations(order[:1], order[1:], PAPER) == [Relation[relation]]
    assert compute_confidence(order, None, [0], [1], PAPER) == pytest.approx(
        [expected_confidence], abs=1e-6
    )


def test_relate_counts_gap_equal_to_tolerance_as_same_depth():
    relations = compute_relations(np.array([1.9, 10.1, 10.1]), np.array([4.4, 12.6, 12.61]), METERS)
    assert relations.tolist() == [0, 0, -1]
    assert compute_relations(
        np.array([1.0, 110, 111]), np.array([1.1, 100, 100]), RATIO
    ).tolist() == [0, 0, 1]


@pytest.mark.parametrize("tolerance", [PAPER, METERS, RATIO])
def test_swapping_pair_negates_relation_and_keeps_confidence(tolerance):
    rng = np.random.default_rng(0)
    order, (a, b) = rng.uniform(1, 30, 40), rng.integers(0, 40, (2, 500))
    assert (
        compute_relations(order[a], order[b], tolerance)
        == -compute_relations(order[b], order[a], tolerance)
    ).all()
    for std in (None, order * 0.05, order * 0):
        confidences = compute_confidence(order, std, a, b, tolerance)
        assert (confidences == compute_confidence(order, std, b, a, tolerance)).all()
        assert ((confidences >= 0) & (confidences <= 1)).all()


@pytest.mark.parametrize("tolerance", [METERS, RATIO])
@pytest.mark.parametrize("noise", ["normal", "logistic", "laplace"])
def test_confidence_is_calibrated(tolerance, noise):
    rng, count = np.random.default_rng(1), 200_000
    order = rng.uniform(10, 40, count)
    std = order * rng.uniform(0.02, 0.1, count)
    errors = getattr(rng, noise)(size=count)
    true_order = np.maximum(order + std * errors / errors.std(), 0.1)
    a, b = np.arange(count).reshape(2, -1)
    is_correct = compute_relations(order[a], order[b], tolerance) == compute_relations(
        true_order[a], true_order[b], tolerance
    )
    confidences = compute_confidence(order, std, a, b, tolerance)
    bins = np.minimum(confidences * 10, 9).astype(int)
    gaps, bin_counts = np.abs(np.bincount(bins, is_correct - confidences)), np.bincount(bins)
    assert gaps.sum() / len(a) < 0.02
    assert (gaps[bin_counts > 1000] / bin_counts[bin_counts > 1000]).max() < 0.06


def test_layers_start_at_nearest_object_and_do_not_chain():
    assert assign_layers(np.array([14.0, 10, 12, 30, 16, 12.5]), METERS).tolist() == [
        2,
        1,
        1,
        3,
        2,
        1,
    ]
    assert assign_layers(np.array([1.0, 1.2, 100, 109]), RATIO).tolist() == [1, 2, 3, 3]
    assert assign_layers(np.array([]), METERS).tolist() == []


@pytest.mark.parametrize("tolerance", [PAPER, METERS, RATIO])
def test_layers_contain_only_same_depth_pairs(tolerance):
    order = np.random.default_rng(2).uniform(1, 40, 100).round(1)
    layer = assign_layers(order, tolerance)
    assert not compute_relations(order[:, None], order, tolerance)[layer[:, None] == layer].any()
    assert (assign_layers(order[::-1], tolerance) == layer[::-1]).all()


def test_tolerance_parses_and_validates_user_input():
    parsed = [Tolerance.parse(text) for text in ("2.5m", " 2.50 M", "10 %", 1.5)]
    assert parsed == [METERS, METERS, RATIO, PAPER]
    assert METERS.resolve_override("10%") == RATIO and METERS.resolve_override(None) == METERS
    for invalid in ("", "-1m", "2ft", "nan", "2,5m"):
        with pytest.raises(UsageError, match="not a tolerance"):
            Tolerance.parse(invalid)
    with pytest.raises(UsageError, match="needs a unit"):
        METERS.resolve_override("2")
    with pytest.raises(UsageError, match="needs distances"):
        PAPER.resolve_override("2m")
