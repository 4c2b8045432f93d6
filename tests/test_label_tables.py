"""Tables of paths and labels."""

import pytest

import cigt_tf
from cigt_tf.errors import CigtError
from tests.helpers import load_dataset, write_photos

TABLES = {
    "plain": ("path,label\n", "{path},{label}\n"),
    "no header": ("", "{path},{label}\n"),
    "excel": (
        "\ufeffsep=;\r\nMy photos, 2026;;\r\n;;\r\nFile;Class;\r\n",
        "{path};{label};\r\n;;\r\n",
    ),
    "tabs, label first": ("Species\tImage\n", "{label}\t{path}\n"),
    "spaces": ("", "{path} {label}\n"),
    "more columns": ("id,file name,LABEL,note\n", '7, "{path}", {label} ,"a, b\nand c"\n'),
    "two label columns": ("path,label_name,label\n", "{path},other,{label}\n"),
    "class id": ("Width,Height,ClassId,Path\n", "32,24,{label},{path}\n"),
    "totals": ("path,label\n", "{path},{label}\nTotal,20\nExported 1/2/2026\n"),
    "windows paths": ("path,label\n", "{backslashed},{label}\n"),
    "absolute paths": ("path,label\n", "{absolute},{label}\n\n"),
    "paths of another machine": ("path,label\n", "C:\\Users\\me\\{backslashed},{label}\n"),
    "absolute paths elsewhere": ("path,label\n", "/input/train/{stem}.png,{label}\n"),
    "file names": ("image,label\n", "{stem}.PNG,{label}\n"),
    "ids": ("id,breed\n", "{stem},{label}\n"),
    "mistyped extensions": ("path,label\n", "{directory}/{stem}.pgn,{label}\n"),
    "zero-width spaces": ("path,label\n", "{path},{label}\u200b\n"),
    "one-hot": ("filename, cat, ñandú\n", "{path}, {is_cat:d}, {is_other:d}\n"),
    "label studio": (
        "annotation_id,annotator,choice,id,image,lead_time\n",
        "{stem},1,{label},{stem},/data/upload/3/0a1b2c3d-{stem}.png,1.5\n",
    ),
    "label studio, local": (
        "image,choice\n",
        "/data/local-files/?d={directory}/{stem}.png,{label}\n",
    ),
    "bounding boxes": ("", "{stem}.png\t{label}\t0\t3\t20\t21\n"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(("head", "row"), TABLES.values(), ids=TABLES)
def test_a_table_gives_what_its_directory_does(head, row, encoding, tmp_path):
    root = write_photos(tmp_path / "photos", ("cat", "ñandú"))
    rows = [
        row.format(
            path=path.relative_to(tmp_path),
            directory=path.parent.relative_to(tmp_path),
            backslashed=str(path.relative_to(tmp_path)).replace("/", "\\"),
            absolute=path,
            stem=path.stem,
            label=path.parent.name.upper() if path.stem == "104" else path.parent.name,
            is_cat=path.parent.name == "cat",
            is_other=path.parent.name != "cat",
        )
        for path in sorted(root.glob("*/*"))
    ]
    (tmp_path / "labels.csv").write_bytes((head + "".join(rows)).encode(encoding))
    actual, expected = load_dataset(tmp_path / "labels.csv"), load_dataset(root)
    assert actual.compute_fingerprint() == expected.compute_fingerprint()


def write_table(path, header, row, stems=range(100, 110)):
    rows = [row.format(stem=stem, label=("cat", "dog")[stem % 2]) for stem in stems]
    path.write_text("\n".join([header, *rows]))
    return path


def count_splits(summary):
    return [
        sum(counts) for counts in zip(*map(dict.values, summary["classes"].values()), strict=True)
    ]


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("anything", ["Train", "val", "TEST"], [6, 2, 2]),
        ("Usage", ["Training", "PublicTest", "PrivateTest"], [6, 0, 4]),
        ("is_valid", ["False", "True", "True"], [4, 4, 2]),
        ("is_training_image", ["1", "1", "0"], [8, 0, 2]),
        ("train", ["1", "1", "0"], [8, 0, 2]),
    ],
)
def test_a_table_may_give_the_splits(header, cells, expected, tmp_path):
    write_photos(tmp_path, ["images"], each=10)
    rows = [f"{100 + i},{'ab'[i % 2]},{cells[max(i // 2 - 2, 0)]}" for i in range(10)]
    (tmp_path / "a.csv").write_text("\n".join([f"id,kind,{header}", *rows]))
    assert count_splits(cigt_tf.inspect(tmp_path / "a.csv")) == expected


def test_a_directory_may_have_a_table_for_each_split(tmp_path):
    for seed, split in enumerate(("train", "test")):
        write_photos(tmp_path, [split], each=10, seed=seed)
        write_table(tmp_path / split / "metadata.csv", "file_name,label", "{stem}.png,{label}")
    assert count_splits(cigt_tf.inspect(tmp_path)) == [10, 0, 10]


def test_a_competition_directory_uses_its_labeled_images_alone(tmp_path):
    for seed, split in enumerate(("train", "test")):
        write_photos(tmp_path, [split], each=10, seed=seed)
    write_table(tmp_path / "train.csv", "id,label", "{stem},{label}")
    write_table(tmp_path / "test.csv", "id", "{stem}")
    write_table(tmp_path / "sample_submission.csv", "id,label", "{stem},cat")
    summary = cigt_tf.inspect(tmp_path)
    assert (count_splits(summary), len(summary["exclusions"])) == ([8, 0, 2], 10)
    (tmp_path / "train").rename(tmp_path / "other")
    (tmp_path / "test").rename(tmp_path / "another")
    with pytest.raises(CigtError, match="line 2: '100' could be"):
        cigt_tf.inspect(tmp_path / "train.csv")


def test_the_layout_of_tiny_imagenet(tmp_path):
    write_photos(tmp_path, ["train/cat/images", "train/dog/images", "test/images"])
    write_table(
        tmp_path / "train/cat/cat_boxes.txt", "", "{stem}.png\t0\t1\t9\t9", range(100, 115, 3)
    )
    write_photos(tmp_path, ["val/images"], each=10, seed=1)
    write_table(tmp_path / "val" / "val_annotations.txt", "", "{stem}.png\t{label}\t0\t1\t9\t9")
    (tmp_path / "wnids.txt").write_text("cat\ndog\n")
    summary = cigt_tf.inspect(tmp_path)
    assert (list(summary["classes"]), count_splits(summary)) == (["cat", "dog"], [8, 10, 2])


def test_directories_that_are_shards_do_not_become_classes(tmp_path):
    write_photos(tmp_path, ["part_a", "part_b", "part_c"], each=4)
    write_table(tmp_path / "metadata.csv", "id,label", "{stem},{label}", range(100, 112))
    assert list(cigt_tf.inspect(tmp_path)["classes"]) == ["cat", "dog"]


@pytest.mark.parametrize("header", ["path,label", ""])
@pytest.mark.parametrize("stems", [[7, *range(100, 110)], [*range(100, 110), 7]])
@pytest.mark.parametrize("row", ["{stem}.png,{label}", "{stem},{label}"])
def test_a_row_without_a_file_is_reported(header, stems, row, tmp_path):
    write_photos(tmp_path, ["."], each=10)
    summary = cigt_tf.inspect(write_table(tmp_path / "a.csv", header, row, stems))
    (exclusion,) = summary["exclusions"]
    assert sum(count_splits(summary)) == 10
    assert exclusion["item"].endswith(("7.png", "7 dog"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\n100.png,cat\n101.png,\n", "line 3: the label is empty"),
        *(
            (b"path,label\n100.png,cat\n101.png,%s\n" % value, "line 3: the label is")
            for value in (b"#N/A", b"#REF!", b"#DIV/0!", b"#NAME?", b"Err:502", b"NaN")
        ),
        (b"100.png,a,train\n102.png,a,test\n101.png,b,other", "line 3: 'other' is not a split"),
        (b"path,label\n100.png,cat\n101.png,?\n", "line 3: the label is '\\?'"),
        (b"path,label\n100.png,crane, bird\n", "line 2 has more cells than the header"),
        (b"path,dx,a,b\n100.png,x,1,0\n101.png,x,0,1\n", "3 columns that could"),
        (b"path,a,b\n100.png,cat,x\n", "2 columns that could contain the labels"),
        (b"path,label\nabsent.png,cat\n", "No column .* names files that exist"),
        (b"path,label,split\n100.png,cat,tset\n", "line 2: 'tset' is not a split"),
        (b"path,label\n100.png,caf\xe9\n", "CSV UTF-8"),
        (b'path,label,note\n100.png,a,"x\n101.png,b,y\n', "line 2: a quote is not closed"),
        (b'path,label\n100.png,a\n101.png,"b\n102.png,a"\n103.png,b', "line 3: a quote is not"),
        (b'path,label\n100.png,a\n"101.png,b\n102.png,a\n', "line 3: a quote is not closed"),
        (b"path,label\n100.png,a\n101.png,b\n102.png,a b\n", "line 4: the data is multi-label"),
        (b"path,label\n100.png,a\n101.png,a|c\n", "line 3: the data is multi-label"),
        (b"path,a,b\n100.png,1,0\n101.png,1,1\n", "line 3: the data is multi-label"),
        (b"path,label\n100.png,a\n100.png,b\n101.png,a\n101.png,c\n", "line 2: .* multi-label"),
    ],
)
def test_an_ambiguous_table_is_explained(content, message, tmp_path):
    (write_photos(tmp_path, ["."]) / "a.csv").write_bytes(content)
    with pytest.raises(CigtError, match=message):
        load_dataset(tmp_path / "a.csv")


def test_a_row_index_is_not_taken_for_the_image_ids(tmp_path):
    write_photos(tmp_path, ["images"], each=10)
    ids = [103, 100, 108, 101, 106, 105, 102, 109, 107, 104]
    rows = [f"{100 + row},{stem},{'ab'[stem % 2]}" for row, stem in enumerate(ids)]
    (tmp_path / "a.csv").write_text("\n".join(["row,id,label", *rows]))
    train = load_dataset(tmp_path / "a.csv").train
    assert train.labels.tolist() == [int(name[-5]) % 2 for name in train.names]


def test_a_label_may_contain_spaces_in_a_space_separated_table(tmp_path):
    table = write_table(
        write_photos(tmp_path, ["."], each=10) / "a.txt", "", "{stem} Big {label} 172"
    )
    assert list(cigt_tf.inspect(table)["classes"]) == ["Big cat 172", "Big dog 172"]


def test_a_test_image_never_replaces_a_missing_training_image(tmp_path):
    for seed, split in enumerate(("train", "test")):
        write_photos(tmp_path, [split], each=10, seed=seed)
    (tmp_path / "train" / "103.png").unlink()
    summary = cigt_tf.inspect(write_table(tmp_path / "a.csv", "file,label", "{stem}.png,{label}"))
    assert (sum(count_splits(summary)), len(summary["exclusions"])) == (9, 1)


def test_a_test_table_without_the_label_column_is_unlabeled(tmp_path):
    write_photos(tmp_path, ["images"], each=14)
    write_table(tmp_path / "train.csv", "id,site,label", "{stem},x,{label}")
    write_table(tmp_path / "test.csv", "id,site", "{stem},{label}", range(110, 114))
    assert count_splits(cigt_tf.inspect(tmp_path)) == [8, 0, 2]


def test_tables_beside_the_split_directories_label_shards_and_flat_splits(tmp_path):
    write_photos(tmp_path, ["Train/0", "Train/1", "Train/2"], each=4)
    write_photos(tmp_path, ["Test", "Meta"], each=2, seed=1)
    write_table(tmp_path / "Train.csv", "id,ClassId", "{stem},{label}", range(100, 112))
    write_table(tmp_path / "Test.csv", "Path,ClassId", "Test/{stem}.png,{label}", [100, 102])
    summary = cigt_tf.inspect(tmp_path)
    assert (list(summary["classes"]), count_splits(summary)) == (["cat", "dog"], [12, 0, 2])


@pytest.mark.parametrize("content", [b"caf\xe9", b"file,author\n100.png,me\n101.png,me"])
def test_an_unrelated_table_beside_class_directories_is_listed_as_unused(content, tmp_path):
    (write_photos(tmp_path, ["cat", "dog"]) / "notes.csv").write_bytes(content)
    summary = cigt_tf.inspect(tmp_path)
    assert list(summary["classes"]) == ["cat", "dog"]
    assert [item["item"] for item in summary["exclusions"]] == [str(tmp_path / "notes.csv")]
