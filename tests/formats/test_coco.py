import pytest
from helpers.datasets import make_coco, write_file, write_image

from nearfar.core.errors import InputError
from nearfar.formats.datasets import read_dataset
from nearfar.formats.file_discovery import read_annotated_frame
from nearfar.formats.media.images import read_image_size

BOX = [10, 20, 30, 40]


def test_coco_reads_string_ids_crowds_areas_and_depth(tmp_path):
    annotations = [
        ("a", 1, BOX, {"depth_m": 4.5, "area": 700}),
        ("a", 3, [0, 0, 10, 10], {}),
        ("a", 1, [50, 0, 100, 50], {"iscrowd": 1}),
    ]
    content = make_coco(annotations, images=["a", "b"])
    content["images"][0]["focal_px"] = 900
    dataset = read_dataset(write_file(tmp_path / "labels.json", content))
    first, empty = dataset.images
    assert (first.image_id, first.scene.focal_px, first.image) == ("a", 900, None)
    assert [(obj.label, obj.box, obj.depth_m) for obj in first.scene.objects] == [
        ("person", [10, 20, 40, 60], 4.5),
        ("car", [0, 0, 10, 10], None),
    ]
    assert first.areas.tolist() == [700, 100]
    assert first.ignored.labels.tolist() == ["person"]
    assert len(empty.scene) == 0
    assert dataset.class_ids == {1: "person", 3: "car"}


@pytest.mark.parametrize(
    "directory", ["val2017", "images/val2017", "annotations/images", "annotations", "images"]
)
def test_coco_finds_images_in_default_directories(tmp_path, directory):
    file = write_file(tmp_path / "annotations" / "instances_val2017.json", make_coco([]))
    image = write_image(tmp_path / directory / "1.jpg", (200, 100))
    assert read_dataset(file).images[0].image == image


def test_coco_coerces_float_ids_and_numeric_strings(tmp_path):
    annotations = [(1.0, 3.0, ["10", "20", "30", "40"], {"depth_m": float("nan")})]
    file = write_file(tmp_path / "set.json", make_coco(annotations, size=("200", "100")))
    scene = read_dataset(file).images[0].scene
    assert (scene.width, scene.labels[0], scene.boxes[0, 2], scene.depth_m) == (
        200,
        "car",
        40,
        None,
    )


def test_coco_strips_whitespace_from_class_names(tmp_path):
    content = make_coco([(1, 1, BOX, {})])
    content["categories"][0]["name"] = " person "
    assert read_dataset(write_file(tmp_path / "a.json", content)).classes == ("person", "car")


def test_coco_finds_images_in_explicit_directory(tmp_path):
    file = write_file(tmp_path / "set.json", make_coco([]))
    image = write_image(tmp_path / "far" / "away" / "1.PNG", (200, 100))
    assert read_dataset(file, images=tmp_path / "far").images[0].image == image


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".avif"])
def test_image_size_applies_exif_orientation(tmp_path, suffix):
    assert read_image_size(write_image(tmp_path / f"a{suffix}", (40, 20), orientation=6)) == (
        20,
        40,
    )


def test_read_frame_rejects_annotations_for_unrotated_size(tmp_path):
    write_image(tmp_path / "1.jpg", (40, 20), orientation=6)
    (labels,) = read_dataset(write_file(tmp_path / "set.json", make_coco([], size=(40, 20)))).images
    with pytest.raises(InputError, match=r"set.json says that .*1.jpg is 40×20, but .* 20×40"):
        read_annotated_frame(labels)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not valid JSON"),
        ([{"image_id": 1}], "no list of images"),
        (make_coco([], images=[]), "lists no image"),
        (make_coco([], images=[1, "1"]), "two images have the id"),
        (make_coco([(2, 1, BOX, {})]), "image 2, which is not listed"),
        (make_coco([(1, 2, BOX, {})]), "image 1: the dataset has no category 2"),
        (make_coco([(1, 1, [1, 2, 3], {})]), "image 1: each bbox must be"),
        (make_coco([(1, 1, [5, 5, -3, 4], {})]), "image 1: .* inverted"),
        (make_coco([(1, 1, [0.1, 0.2, 0.3, 0.4], {})]), "image 1: .* fractions"),
        (make_coco([], size=(None, None)), "image 1: the image size is missing"),
    ],
)
def test_coco_error_names_file_and_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"set.json.*{cause}"):
        read_dataset(write_file(tmp_path / "set.json", content))
