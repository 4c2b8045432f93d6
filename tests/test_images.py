"""The image loader, and its twin in the serving graph."""

import functools
import io
import shutil
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from cigt_tf.data.images.reading import NotAnImageError
from cigt_tf.errors import CigtError
from cigt_tf.export.graph_images import decode_batch, decode_image
from cigt_tf.metadata.description import Preprocessing
from tests.helpers import ROOT, read_image, run_python

WHOLE = Preprocessing(24, 32, 3, "stretch")
# How a camera stores an upright scene under each EXIF orientation.
STORED_AS = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def make_scene(height=24, width=32):
    y, x = np.meshgrid(np.linspace(0, 1, height), np.linspace(0, 1, width), indexing="ij")
    return (255 * np.stack([y, x, np.sin(3 * y * x) ** 2], 2)).astype(np.uint8)


def encode_image(image, image_format, orientation=None, endian="<", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"].endian = endian
        options["exif"].update({0x010F: "Maker", 0x0112: orientation})
    stream = io.BytesIO()
    image.save(stream, image_format, quality=98, **options)
    return stream.getvalue()


@pytest.fixture
def load(tmp_path):
    def read(content, preprocessing=WHOLE):
        (tmp_path / "wrong-extension.jpg").write_bytes(content)
        return read_image(tmp_path / "wrong-extension.jpg", preprocessing).astype(int)

    return read


@functools.cache
def trace_decoder(preprocessing):
    signature = [tf.TensorSpec([], tf.string)]
    return tf.function(lambda c: decode_image(c, preprocessing), input_signature=signature)


def serve(content, preprocessing=WHOLE):
    return trace_decoder(preprocessing)(content).numpy().astype(int)


@pytest.mark.parametrize(
    "image_format",
    ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000", "TGA", "QOI", "PCX"],
)
def test_formats_are_known_by_content(image_format, load):
    assert np.abs(load(encode_image(make_scene(), image_format)) - make_scene()).mean() < 6


def test_heic(tmp_path):
    """The fixture is `make_scene(48, 64)` stored on its size, as a phone would store it."""
    path = shutil.copy(ROOT / "tests" / "fixtures" / "rotated.heic", tmp_path / "a.bin")
    image = read_image(path, Preprocessing(48, 64, 3, "stretch"))
    assert np.abs(image.astype(int) - make_scene(48, 64)).mean() < 4


@pytest.mark.parametrize("orientation", STORED_AS)
def test_a_rotated_photo_comes_out_upright(orientation, load):
    stored = STORED_AS[orientation](make_scene())
    for image_format, endian in (
        ("JPEG", "<"),
        ("JPEG", ">"),
        ("PNG", ">"),
        ("TIFF", "<"),
        ("WEBP", "<"),
    ):
        for read in (load, serve) if image_format in ("JPEG", "PNG") else (load,):
            assert (
                np.abs(
                    read(encode_image(stored, image_format, orientation, endian)) - make_scene()
                ).mean()
                < 4
            )


def list_pixel_formats():
    color, gray = make_scene(), make_scene()[..., 2]
    as_rgb, palette = np.repeat(gray[..., None], 3, 2), Image.fromarray(color).quantize()
    alpha = np.full_like(gray, 255)
    alpha[:8] = 0
    on_white = np.where(alpha[..., None], color, 255)
    few, ink = Image.fromarray(color).quantize(4), Image.fromarray(gray > 128)
    few_colors = np.asarray(few.convert("RGB"))
    keyed = np.where(np.asarray(few)[..., None] == 1, 255, few_colors)
    return {
        "1 bit": (encode_image(ink, "PNG"), np.asarray(ink.convert("RGB"))),
        "2-bit palette": (encode_image(few, "PNG"), few_colors),
        "4-bit palette": (encode_image(few, "PNG", bits=4), few_colors),
        "2-bit palette with a clear color": (encode_image(few, "PNG", transparency=1), keyed),
        "gray": (encode_image(gray, "PNG"), as_rgb),
        "gray jpeg": (encode_image(gray, "JPEG"), as_rgb),
        "gray and alpha": (encode_image(np.dstack([gray, alpha | 255]), "PNG"), as_rgb),
        "16 bits": (encode_image(gray.astype(np.uint16) * 257, "PNG"), as_rgb),
        "16-bit color": (tf.io.encode_png(color.astype(np.uint16) * 257).numpy(), color),
        "palette": (encode_image(palette, "PNG"), np.asarray(palette.convert("RGB"))),
        "alpha": (encode_image(np.dstack([color, alpha]), "PNG"), on_white),
        "cmyk": (encode_image(Image.fromarray(color).convert("CMYK"), "JPEG"), color),
    }


@pytest.mark.parametrize("mode", list_pixel_formats())
def test_pixel_formats_give_the_clean_image(mode, load):
    content, clean = list_pixel_formats()[mode]
    for read in (load, serve):
        assert np.abs(read(content) - clean).max() <= 3


def test_crop_pad_and_stretch(load):
    thirds = encode_image(np.tile(np.repeat(np.uint8([50, 100, 150]), 6), (6, 1)), "PNG")
    actual = {
        method: load(thirds, Preprocessing(6, 6, 1, method))[..., 0]
        for method in ("crop", "pad", "stretch")
    }
    assert (actual["crop"] == 100).all()
    assert (actual["stretch"][:, [0, -1]] == [50, 150]).all()
    assert actual["pad"][:, 0].tolist() == [0, 0, 50, 50, 0, 0]


@given(
    size=st.tuples(st.integers(1, 500), st.integers(1, 500)),
    image_format=st.sampled_from(["JPEG", "PNG"]),
    orientation=st.sampled_from([1, 6]),
    method=st.sampled_from([(3, "crop"), (1, "pad"), (3, "stretch")]),
)
def test_the_serving_graph_preprocesses_as_training_does(
    size, image_format, orientation, method, load
):
    noisy = make_scene(*size) // 2 + np.random.default_rng(0).integers(0, 128, (*size, 3), np.uint8)
    content, preprocessing = (
        encode_image(noisy, image_format, orientation),
        Preprocessing(14, 18, *method),
    )
    assert np.abs(serve(content, preprocessing) - load(content, preprocessing)).max() <= 2


def test_a_corrupt_exif_block_leaves_the_image_as_it_is():
    content = encode_image(make_scene(), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")
    assert np.abs(serve(content) - make_scene()).mean() < 4


def test_a_huge_image_is_rejected_before_it_is_decoded(load):
    content = encode_image(make_scene(), "PNG")
    header = b"IHDR" + struct.pack(">II", 15_000, 15_000) + content[24:29]
    huge = content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    with pytest.raises(CigtError, match=r"wrong-extension\.jpg has more than 80,000,000 pixels"):
        load(huge)
    assert decode_batch([huge], WHOLE)[1] == b"more than 80,000,000 pixels"


def test_corrupt_images_differ_from_stray_files(load, tmp_path):
    for content in (b"", b"words", encode_image(make_scene(), "JPEG")[:-200]):
        with pytest.raises(CigtError, match="wrong-extension") as error:
            load(content)
        assert error.type is CigtError
    (tmp_path / "notes.txt").write_text("words")
    with pytest.raises(NotAnImageError):
        read_image(tmp_path / "notes.txt", WHOLE)


def test_postscript_is_never_interpreted(load):
    with pytest.raises(CigtError, match="not in a known image format"):
        load(encode_image(make_scene(), "EPS"))


def test_each_file_of_a_batch_has_its_own_status():
    good = encode_image(make_scene(), "PNG")
    contents = [good, b"", b"words", good[:60], encode_image(make_scene(), "JPEG")[:30], good]
    images, statuses = decode_batch(contents, WHOLE)
    unknown = b"not a JPEG or PNG"
    assert statuses.numpy().tolist() == [b"ok", unknown, unknown, b"corrupt", b"corrupt", b"ok"]
    np.testing.assert_array_equal(images.numpy()[[0, 5]], [make_scene()] * 2)
    assert decode_batch([good[:60]], WHOLE)[1] == b"corrupt"


@pytest.mark.parametrize(
    "xmp", ['<a tiff:Orientation="6"/>', "<tiff:Orientation>6</tiff:Orientation>"]
)
def test_an_orientation_in_xmp_applies_unless_exif_has_one(xmp, load):
    png_info = PngImagePlugin.PngInfo()
    png_info.add_itxt("XML:com.adobe.xmp", xmp)
    jpeg_xmp = b"\xff\n" + xmp.encode() + b"\n\xfe"
    for image_format, options in (("JPEG", {"xmp": jpeg_xmp}), ("PNG", {"pnginfo": png_info})):
        rotated = encode_image(STORED_AS[6](make_scene()), image_format, **options)
        for content in (
            rotated,
            encode_image(make_scene(), image_format, orientation=1, **options),
        ):
            for read in (load, serve):
                assert np.abs(read(content) - make_scene()).mean() < 4


def test_a_malformed_exif_tag_does_not_hide_the_orientation(load):
    orientation, resolution_as_text = (0x0112, 3, 1, 6), (0x011A, 2, 4, 0x6261)
    entries = b"".join(struct.pack("<HHII", *entry) for entry in (orientation, resolution_as_text))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    for read in (load, serve):
        assert (
            np.abs(
                read(encode_image(STORED_AS[6](make_scene()), "JPEG", exif=exif)) - make_scene()
            ).mean()
            < 4
        )
    assert (
        np.abs(
            load(encode_image(make_scene(), "JPEG", exif=b"Exif\0\0garbage!")) - make_scene()
        ).mean()
        < 4
    )


def test_the_stored_background_and_levels_apply_in_both_loaders(load):
    preprocessing = Preprocessing(24, 32, 3, background=0, levels=(1000.0, 5080.0))
    gray, alpha = make_scene()[..., 2], np.uint8(make_scene()[..., 0] > 128) * 255
    for content, expected in (
        (encode_image(1000 + 16 * gray.astype(np.uint16), "PNG"), gray[..., None]),
        (
            encode_image(np.dstack([make_scene(), alpha]), "PNG"),
            make_scene() * (alpha[..., None] > 0),
        ),
    ):
        for read in (load, serve):
            assert np.abs(read(content, preprocessing) - expected).max() <= 1


def test_a_phone_sized_jpeg_loads_without_changing_the_limit_of_pillow(tmp_path):
    Image.new("L", (16_320, 12_240), 77).save(tmp_path / "a.jpg")
    script = f"""
from PIL import Image
limit = Image.MAX_IMAGE_PIXELS
from pathlib import Path
from cigt_tf.data.images.reading import Preprocessing, decode_image
image = decode_image(Path({str(tmp_path / "a.jpg")!r}), Preprocessing(8, 8, 1)).image
print(image.getpixel((0, 0)), Image.MAX_IMAGE_PIXELS == limit)
"""
    result = run_python("-c", script)
    assert (result.stdout, result.stderr) == ("77 True\n", "")
