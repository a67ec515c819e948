import math

import pytest

from nearfar import UsageError
from nearfar.core.camera import estimate_focal, focal_from_35mm, resolve_focal


def test_focal_lengths_match_worked_examples():
    assert resolve_focal(None, 90, 1000) == pytest.approx(500)
    assert resolve_focal(721.5, None, 1000) == 721.5
    assert resolve_focal(None, None, 1000) is None
    assert focal_from_35mm(50, 3600, 2400) == pytest.approx(5000)
    assert round(focal_from_35mm(26, 4032, 3024)) == 3029
    assert estimate_focal(1920, 1080) == estimate_focal(1080, 1920) == pytest.approx(1371, abs=1)


@pytest.mark.parametrize(
    ("focal_px", "fov_deg"),
    [(700, 60), (0, None), (math.nan, None), (math.inf, None), (None, 0), (None, 180)],
)
def test_resolve_focal_rejects_invalid_values(focal_px, fov_deg):
    with pytest.raises(UsageError):
        resolve_focal(focal_px, fov_deg, 1000)
