import numpy as np
import pytest
import supervision as sv

import nearfar
from nearfar import UsageError

SIZE, FOCAL_PX, CAMERA_HEIGHT_M = (1280, 720), 1000, 1.5
DEPTHS = [24, 8, 14]


def project_box(depth, lateral_m, width=0.6, height=1.72):
    """Return the box of an object on the ground plane, for a camera with zero pitch."""
    corners_m = [
        lateral_m - width / 2,
        CAMERA_HEIGHT_M - height,
        lateral_m + width / 2,
        CAMERA_HEIGHT_M,
    ]
    return np.array(corners_m) * FOCAL_PX / depth + np.tile(SIZE, 2) / 2


PEOPLE = np.array([project_box(depth, depth / 4 - 4) for depth in DEPTHS])


def order_people(labels=("person",) * 3, **options):
    return nearfar.order(PEOPLE, labels, image_size=SIZE, **options)


def test_order_needs_focal_length_only_for_depth_m():
    assert (order_people().ids.tolist(), order_people().depth_m) == ([1, 2, 0], None)
    np.testing.assert_allclose(order_people(focal_px=FOCAL_PX).depth_m, sorted(DEPTHS), rtol=0.12)
    by_fov = order_people(fov_deg=np.degrees(2 * np.arctan(640 / FOCAL_PX)))
    np.testing.assert_allclose(by_fov.depth_m, order_people(focal_px=FOCAL_PX).depth_m, atol=0.002)


@pytest.mark.parametrize(
    "reference_scale", [{"camera_height_m": CAMERA_HEIGHT_M}, {"sizes": {"totem": 1.72}}]
)
def test_order_needs_reference_scale_for_unknown_class(reference_scale):
    assert order_people(["totem"] * 3, focal_px=FOCAL_PX).depth_m is None
    scene = order_people(["totem"] * 3, focal_px=FOCAL_PX, **reference_scale)
    assert scene.depth_m[0] == pytest.approx(8, rel=0.25)


def test_order_applies_same_depth():
    assert order_people(focal_px=FOCAL_PX, same_depth="10m").layers.tolist() == [1, 1, 2]


def test_order_round_trips_supervision():
    detections = sv.Detections(PEOPLE, class_id=np.zeros(3, int), tracker_id=np.array([7, 8, 9]))
    scene = nearfar.order(detections, class_names=["person"], image_size=SIZE, focal_px=FOCAL_PX)
    converted = nearfar.to_supervision(scene)
    assert converted.tracker_id.tolist() == [8, 9, 7]
    assert converted["depth_m"].tolist() == order_people(focal_px=FOCAL_PX).depth_m.tolist()
    assert converted.confidence is None


def test_order_keeps_ids_and_unknown_keys():
    objects = [
        {"id": name, "label": "person", "box": box.tolist(), "note": name * 2}
        for name, box in zip("abc", PEOPLE, strict=True)
    ]
    data = nearfar.order({"width": 1280, "height": 720, "site": 4, "objects": objects}).to_dict()
    assert data["site"] == 4
    assert [obj["id"] + obj["note"] for obj in data["objects"]] == ["bbb", "ccc", "aaa"]


def test_order_rejects_invalid_arguments():
    with pytest.raises(UsageError, match="not both"):
        order_people(focal_px=FOCAL_PX, fov_deg=60)
    with pytest.raises(UsageError, match="no orderer 'absent'"):
        order_people(orderer="absent")
