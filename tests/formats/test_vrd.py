import pytest

from nearfar.core.errors import InputError, UsageError
from nearfar.core.relations import Relation
from nearfar.formats.datasets import read_dataset

OBJECT_HEADER = "image_id,object_id,entity,xmin,xmax,ymin,ymax\n"
PAIR_HEADER = "image_id_1,object_id_1,image_id_2,object_id_2,distance,occlusion,raw_distance\n"
THREE_OBJECTS = "a,7,/m/1,0,0.5,0.25,1\na,8,/m/2,0.5,1,0,0.5\na,9,/m/2,0,1,0,1\n"


def write_vrd(directory, objects=THREE_OBJECTS, pairs="", part="test", transform=lambda text: text):
    files = {
        "class-descriptions-boxable.csv": "/m/1,Human head\n/m/2,Car\n",
        f"within_image_objects_{part}.csv": OBJECT_HEADER + objects,
        f"within_image_vrd_{part}.csv": PAIR_HEADER + pairs,
    }
    for name, text in files.items():
        (directory / name).write_bytes(transform(text).encode())
    return directory


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace(",", ";").replace("\n", "\r\n"),
        lambda text: "Exported\n\n" + text.replace(",", "\t").replace("xmin", "XMin") + "\t\t\n",
    ],
)
def test_vrd_reads_boxes_class_names_and_pairs(tmp_path, transform):
    pairs = 'a,7,a,8,2,0,"2,2"\na,9,a,8,3,0,"3,3"\na,7,a,9,0,0,"0,0"\na,8,a,7,1,0,"1,1"\n'
    (labels,) = read_dataset(write_vrd(tmp_path, pairs=pairs, transform=transform), "test").images
    assert labels.scene.labels.tolist() == ["human head", "car", "car"]
    assert labels.scene.boxes[0].tolist() == [0, 192, 512, 768]
    assert labels.pairs.tolist() == [[0, 1, Relation.behind], [2, 1, Relation.same_depth]]


def test_vrd_single_table_is_split_by_image_id_hash(tmp_path):
    def read_image_ids(count, split):
        write_vrd(tmp_path, "".join(f"image{n},0,/m/2,0,1,0,1\n" for n in range(count)))
        return {labels.image_id for labels in read_dataset(tmp_path, split).images}

    train, val = read_image_ids(500, "train"), read_image_ids(500, None)
    assert not train & val and len(train | val) == 500 and 75 < len(val) < 125
    assert read_image_ids(100, "val") < val
    with pytest.raises(UsageError, match="no split 'dev'"):
        read_image_ids(5, "dev")


def test_vrd_multiple_tables_are_splits(tmp_path):
    write_vrd(tmp_path, part="train")
    write_vrd(tmp_path, "b,0,/m/2,0,1,0,1\n", part="validation")
    assert read_dataset(tmp_path, "train").images[0].image_id == "a"
    assert read_dataset(tmp_path).images[0].image_id == "b"


@pytest.mark.parametrize(
    ("objects", "pairs", "cause"),
    [
        ("a,7,/m/1,0,wide,0,1\n", "", "line 2: 'wide' is not a number"),
        ("a,7,/m/1,0,1\n", "", "line 2: 5 fields"),
        ("a,7,/m/1,0,1,0,1,5\n", "", "line 2: 8 fields"),
        ("a,7,/m/1,0,640,0,480\n", "", "line 2: corners must be fractions"),
        (THREE_OBJECTS + THREE_OBJECTS, "", "line 5: image a already has an object 7"),
        (THREE_OBJECTS, "a,7,a,5,1,0,1\n", "line 2: image a has no object pair 7, 5"),
        (THREE_OBJECTS, "a,7,a,8,4,0,1\n", "line 2: distance must be"),
    ],
)
def test_vrd_error_names_line_and_cause(tmp_path, objects, pairs, cause):
    with pytest.raises(InputError, match=cause):
        read_dataset(write_vrd(tmp_path, objects, pairs), "test")
