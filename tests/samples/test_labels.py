import csv
import json
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from htpforge import UserError
from htpforge.errors import BuildWarning
from htpforge.samples.labels import Labeller
from htpforge.samples.reader import Sample

NAMES = ["a.png", "b c.png", "sub/a.png"]
CLEAN = dict(zip(NAMES, ["one", "two, too", '"3'], strict=True))


def labels_in(path, text=None, names=NAMES):
    if text is not None:
        path.write_bytes(text.encode())
    samples = [Sample(name, dict) for name in names]
    with warnings.catch_warnings(action="error") if names is NAMES else warnings.catch_warnings():
        return {
            name: label.value for name, label in Labeller([path], [("data", samples)]).of(samples).items()
        }


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.txt", 'a.png\tone\nb c.png\ttwo, too\nsub/a.png\t"3'),
        ("l.txt", '\ufeffdata\\A.PNG\tone\r\n\r\n./b c.png\ttwo, too\r\ndata\\sub\\a.png\t"3\r\n'),
        ("l.txt", 'a.png\tone\nb c.png\ttwo, too\nsub/a.png\t"""3"\n'),
        ("l.csv", 'file,label\na.png,one\nb c.png,"two, too"\n,\nsub/a.png,"""3"\n'),
        ("l.csv", 'My set\nId;Text;Image\n1;one;a.png\n2;two, too;b c.png\n3;"""3";sub/a.png\n'),
    ],
)
def test_each_way_to_save_gives_the_same(tmp_path, name, text):
    assert labels_in(tmp_path / name, text) == CLEAN


def test_class_lists_folders_and_coco(tmp_path):
    assert list(labels_in(tmp_path / "l.txt", "a.png 0\nb c.png 1\nsub/a.png 2\n").values()) == [
        "0",
        "1",
        "2",
    ]
    names = ["cat/1.png", "dog/1.png"]
    for name in names:
        (tmp_path / "data" / name).parent.mkdir(parents=True)
        (tmp_path / "data" / name).touch()
    assert list(labels_in(tmp_path / "data", names=names).values()) == ["cat", "dog"]
    coco = {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(NAMES)],
        "annotations": [{"image_id": 1, "category_id": 7, "bbox": [1, 2, 3, 4]}],
        "categories": [{"id": 7, "name": "cat"}],
    }
    assert list(map(len, labels_in(tmp_path / "l.json", json.dumps(coco)).values())) == [0, 1, 0]


@given(
    st.lists(st.text("ab ,;\"'|é字1", min_size=1).map(str.strip), min_size=3, max_size=3),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_csv_file(tmp_path_factory, texts, separator):
    path = tmp_path_factory.mktemp("labels") / "l.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("path", "text"), *zip(NAMES, texts, strict=True)])
    assert list(labels_in(path).values()) == texts


def test_what_has_no_partner_is_named(tmp_path):
    with pytest.warns(BuildWarning) as caught:
        labels_in(tmp_path / "l.txt", "a.png\tx\ngone.png\ty\n", ["a.png", "bare.png"])
    assert "gone.png (l.txt:2)" in str(caught[0].message) and "bare.png" in str(caught[1].message)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("l.txt", "", "it is empty"),
        ("l.txt", "a.png\tx\na.png\ty\n", "l.txt:2: a.png has another label"),
        ("l.txt", 'a.png\t[{"points": 3}]', "l.txt:1: this is no list of text boxes"),
        ("l.csv", "a.png,x,y\nb c.png,x,y\n", "several columns"),
        ("l.json", '{"images": []}', "it has no 'categories'"),
        (
            "l.json",
            '{"categories": [{"id": 1, "name": "a"}], "images": [{"id": 1, "file_name": "a.png"}], '
            '"annotations": [{"image_id": 1, "category_id": 1, "bbox": [NaN, 0, 1, 1]}]}',
            r"annotations\[0\]: its bbox is \[nan",
        ),
        ("l.json", "{\n,", "l.json:2: this is not valid JSON"),
    ],
)
def test_refusals(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        labels_in(tmp_path / name, text)
