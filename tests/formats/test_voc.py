import pytest
from helpers.datasets import write_file, write_image

from nearfar.core.errors import InputError
from nearfar.formats.datasets import read_dataset


def make_object_xml(name, box, extra_xml=""):
    corners = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=False)
    bndbox = "".join(f"<{tag}>{value}</{tag}>" for tag, value in corners)
    return f"<object>{extra_xml}<name>{name}</name><bndbox>{bndbox}</bndbox></object>"


def make_annotation_xml(*objects, size=(200, 100)):
    size = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation><filename>old.jpg</filename>{size}{''.join(objects)}</annotation>"


def test_voc_reads_challenge_layout(tmp_path):
    head = make_object_xml("head", [1, 1, 5, 5]).replace("object", "part")
    person = make_object_xml("person", [10.5, 20.25, 30, 40], head)
    difficult = make_object_xml("dog", [1, 2, 30, 40], "<difficult>1</difficult>")
    root = tmp_path / "VOC2012"
    write_file(root / "Annotations/a.xml", make_annotation_xml(person, difficult))
    write_file(
        root / "Annotations/b.xml", make_annotation_xml(make_object_xml("cat", [1, 2, 30, 40]))
    )
    write_file(root / "ImageSets/Main/val.txt", "a\n")
    image = write_image(root / "JPEGImages/a.jpg", (200, 100))
    for dataset in map(read_dataset, (root, tmp_path)):
        (labels,) = dataset.images
        assert labels.scene.boxes.tolist() == [[10.5, 20.25, 30, 40]]
        assert (labels.image, labels.ignored.labels.tolist()) == (image, ["dog"])
        assert dataset.classes == ("cat", "dog", "person")


def test_voc_reads_split_directories_with_adjacent_images(tmp_path):
    for name in ("train/a", "valid/b"):
        write_file(
            tmp_path / f"{name}.xml",
            make_annotation_xml(make_object_xml("cat", [1, 2, 30, 40]), size=(0, 0)),
        )
        write_image(tmp_path / f"{name}.png", (64, 48))
    (labels,) = read_dataset(tmp_path).images
    assert (labels.image_id, labels.scene.width, labels.scene.height) == ("b", 64, 48)


@pytest.mark.parametrize(
    ("encoding", "declared", "is_read"),
    [
        ("cp1252", True, True),
        ("utf-16", False, True),
        ("cp1252", False, False),
        ("gbk", True, False),
    ],
)
def test_voc_non_utf8_file_is_read_or_reported(tmp_path, encoding, declared, is_read):
    head = f'<?xml version="1.0" encoding="{encoding}"?>' * declared
    (tmp_path / "a.xml").write_text(
        head + make_annotation_xml(make_object_xml("tür", [1, 2, 30, 40])), encoding
    )
    if is_read:
        assert read_dataset(tmp_path).classes == ("tür",)
    else:
        with pytest.raises(InputError, match=r"a\.xml .*save it as UTF-8"):
            read_dataset(tmp_path)


ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<annotation>", "not valid XML"),
        (f'<!DOCTYPE a [<!ENTITY e0 "ha">{ENTITIES}]><annotation>&e9;</annotation>', "entities"),
        ("<annotations/>", "not Pascal VOC"),
        (make_annotation_xml(make_object_xml("cat", [1, 2, 3])), "object 1: it needs"),
        (
            make_annotation_xml(make_object_xml("cat", [1, 2, "x", 4])),
            "object 1: 'x' is not a number",
        ),
    ],
)
def test_voc_error_names_file_and_cause(tmp_path, text, cause):
    write_file(tmp_path / "a.xml", text)
    with pytest.raises(InputError, match=f"a.xml.*{cause}"):
        read_dataset(tmp_path)
