import numpy as np
import pytest
from helpers.datasets import write_file, write_image
from PIL import Image
from scipy.io import savemat

from nearfar.core.errors import InputError
from nearfar.formats import citypersons_plus
from nearfar.formats.datasets import read_dataset


def write_mat(path, images):
    cells = np.empty((1, len(images)), dtype=object)
    for index, rows in enumerate(images):
        name = f"bonn_{index}_leftImg8bit.png"
        cells[0, index] = {"cityname": "bonn", "im_name": name, "bbs": np.uint16(rows)}
    path.parent.mkdir(exist_ok=True)
    savemat(path, {"anno_val_aligned": cells}, do_compression=True)
    return path


def make_row(class_id, box, visible=None):
    return [class_id, *box, 24000, *(visible or box)]


def test_read_mat_parses_classes_visibility_and_ignore_regions(tmp_path):
    pedestrian = make_row(1, [100, 200, 300, 700], [100, 200, 300, 350])
    others = [make_row(class_id, [10 * class_id, 0, 9, 60]) for class_id in (0, 2, 3, 4, 5)]
    file = write_mat(
        tmp_path / "annotations/anno_val.mat", [[pedestrian, *others], [], [pedestrian]]
    )
    image = write_image(tmp_path / "leftImg8bit/val/bonn/bonn_0_leftImg8bit.png", (2048, 1024))
    first, empty, single = read_dataset(file).images
    assert first.scene.labels.tolist() == ["pedestrian", "rider", "sitting person", "other person"]
    assert first.ignored.boxes[:, 0].tolist() == [0, 50]
    assert first.visibility.tolist() == [0.5, 1, 1, 1]
    assert (first.image, first.image_id, first.group) == (image, 1, "bonn")
    assert (len(empty.scene), empty.scene.width) == (0, 2048)
    assert single.scene.boxes.tolist() == [[100, 200, 400, 900]]


def test_read_mat_reports_corrupt_file(tmp_path):
    file = write_mat(tmp_path / "anno_val.mat", [[make_row(1, [1, 2, 30, 40])]])
    assert len(read_dataset(file).images[0].scene) == 1
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"anno_val\.mat is not CityPersons'"):
        read_dataset(file)


def test_read_json_parses_benchmark_ground_truth(tmp_path):
    person = {"image_id": 1, "category_id": 1, "bbox": [5, 5, 20, 50], "height": 50}
    content = {
        "images": [{"id": 1, "im_name": "bonn_0.png", "width": 2048, "height": 1024}],
        "annotations": [person | {"ignore": 0, "vis_ratio": 0.7}, person | {"ignore": 1}],
        "categories": [{"id": 1, "name": "pedestrian"}, {"id": 0, "name": "ignore region"}],
    }
    dataset = read_dataset(write_file(tmp_path / "val_gt.json", content))
    (labels,) = dataset.images
    assert dataset.classes == ("pedestrian",)
    assert (labels.visibility.tolist(), len(labels.ignored)) == ([0.7], 1)


def test_build_adds_context_classes_from_instance_maps(tmp_path):
    instances = np.zeros((1024, 2048), dtype=np.uint16)
    instances[500:, :1000], instances[500:, 1000:] = 7, 8
    instances[560:640, 290:350], instances[560:640, 590:660] = 33001, 32000
    instances[550:660, 1400:1700], instances[100:120, 50:90] = 26003, 33
    people = [
        make_row(1, [100, 500, 40, 100]),
        make_row(1, [1100, 500, 40, 100], [1100, 500, 40, 50]),
    ]
    occluded = make_row(1, [1500, 500, 40, 100])
    riders = [make_row(2, [300, 500, 40, 100]), make_row(2, [600, 500, 40, 100])]
    others = [make_row(3, [0, 0, 30, 60]), make_row(0, [900, 0, 30, 60])]
    mat = write_mat(tmp_path / "anno_val.mat", [[*people, occluded, *riders, *others]])
    with pytest.raises(InputError, match="has no bonn_0_gtFine_instanceIds"):
        citypersons_plus.build(mat, tmp_path / "gtFine", tmp_path / "plus.json")
    (tmp_path / "gtFine/val/bonn").mkdir(parents=True)
    Image.fromarray(instances).save(tmp_path / "gtFine/val/bonn/bonn_0_gtFine_instanceIds.png")
    citypersons_plus.build(mat, tmp_path / "gtFine", tmp_path / "plus.json")

    (labels,) = read_dataset(tmp_path / "plus.json").images
    assert labels.scene.labels.tolist() == [
        *("pedestrian on road", "pedestrian on sidewalk", "pedestrian on sidewalk"),
        *("rider with bicycle", "rider with motorcycle", "sitting person"),
        *("vehicle", "motorcycle", "bicycle"),
    ]
    assert labels.scene.boxes[[0, 6]].tolist() == [[100, 500, 140, 600], [1400, 550, 1700, 660]]
    assert labels.visibility[:2].tolist() == [1, 0.5]
    assert labels.ignored.labels.tolist() == ["", "bicycle"]
