import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from htpforge import UserError
from htpforge.samples.inputs import ModelInput
from htpforge.samples.reader import Reader

PIXELS = {"scale": 1}


def read(path, preprocess=PIXELS, shape=(1, 3, 4, 6), dtype="float32"):
    return Reader([ModelInput("x", np.dtype(dtype), shape)], preprocess).read(path, path.name)["x"]


def saved(image, path, **options):
    image.save(path, **options)
    return path


def ramp(width=6, height=4):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)


def test_pixels_are_reordered_scaled_and_normalised_for_each_channel(tmp_path):
    path = saved(Image.fromarray(ramp()), tmp_path / "a.png")
    got = read(path, {"color": "BGR", "mean": [0.1, 0.2, 0.3], "std": 0.5})
    expected = (ramp()[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(got[0], expected.transpose(2, 0, 1), atol=1e-6)


def test_a_channel_last_integer_input_gets_the_pixels_as_they_are(tmp_path):
    path = saved(Image.fromarray(ramp()), tmp_path / "a.png")
    np.testing.assert_array_equal(read(path, {}, (1, 4, 6, 3), "uint8")[0], ramp())


@pytest.mark.parametrize(
    ("image", "name", "rgb"),
    [
        (Image.new("L", (6, 4), 90), "grey.png", (90, 90, 90)),
        (Image.new("1", (6, 4), 1), "bits.png", (255, 255, 255)),
        (Image.new("RGB", (6, 4), (10, 200, 30)).quantize(), "palette.gif", (10, 200, 30)),
        (Image.new("RGBA", (6, 4), (0, 0, 0, 0)), "clear.png", (255, 255, 255)),
        (Image.new("LA", (6, 4), (0, 128)), "half.png", (127, 127, 127)),
        (Image.new("CMYK", (6, 4), (255, 0, 0, 0)), "cyan.JPG", (0, 255, 255)),
        (Image.fromarray(np.full((4, 6), 100 * 257, np.uint16)), "deep.png", (100, 100, 100)),
        (Image.fromarray(np.full((4, 6), 100 * 257, np.uint16)), "deep.TIFF", (100, 100, 100)),
    ],
)
def test_every_kind_of_image_gives_the_colour_that_a_viewer_shows(tmp_path, image, name, rgb):
    np.testing.assert_allclose(read(saved(image, tmp_path / name))[0, :, 0, 0], rgb, atol=1)


def test_an_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view.
    path = saved(Image.fromarray(np.rot90(ramp())), tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read(path)[0], ramp().transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("resize", "size", "filled"),
    [
        ("pad", (4, 8), (4, 2)),
        ("pad", (80, 8), (4, 6)),
        ("fit", (12, 4), (2, 6)),
        ("stretch", (1, 9), (4, 6)),
    ],
)
def test_padding_is_added_after_normalisation_to_the_right_and_below(tmp_path, resize, size, filled):
    path = saved(Image.new("RGB", size, "white"), tmp_path / "a.png")
    expected = np.zeros((4, 6))
    expected[: filled[0], : filled[1]] = 1
    np.testing.assert_allclose(read(path, {"resize": resize, "mean": 0.5, "std": 0.5})[0, 0], expected)


def test_crop_takes_the_centre(tmp_path):
    path = saved(Image.fromarray(ramp(12, 8)), tmp_path / "a.png")
    got = read(path, {"resize": "crop", "crop_fraction": 0.5, "scale": 1})
    np.testing.assert_array_equal(got[0], ramp(12, 8)[2:6, 3:9].transpose(2, 0, 1))


def test_without_antialiasing_pixels_are_sampled_at_their_centres_as_opencv_does(tmp_path):
    path = saved(Image.fromarray(ramp(18, 12)), tmp_path / "a.png")
    got = read(path, {"antialias": False, "scale": 1})
    np.testing.assert_allclose(got[0], ramp(18, 12)[1::3, 1::3].transpose(2, 0, 1), atol=1)


@pytest.mark.parametrize(
    ("preprocess", "shape", "message"),
    [
        (None, (1, 3, 4, 6), "no inference.yml"),
        ({"resize": "none"}, (1, 3, 8, 8), "a.png: it is 6x4, but the model takes 8x8"),
        ({"mean": [0.5, 0.5]}, (1, 3, 4, 6), "mean has 2 values"),
        ({"mean": 127.5}, (1, 3, 4, 6), "Add `scale: 1`"),
        ({"color": "GRAY"}, (1, 3, 4, 6), "does not fit"),
        ({}, (1, 128), "no grey or colour image"),
    ],
)
def test_preprocessing_that_cannot_be_right_is_refused(tmp_path, preprocess, shape, message):
    with pytest.raises(UserError, match=message):
        read(saved(Image.fromarray(ramp()), tmp_path / "a.png"), preprocess, shape)


@given(st.sampled_from(["png", "jpg", "bmp"]), st.integers(0, 150), st.binary(max_size=4), st.booleans())
def test_a_damaged_image_is_read_or_named(tmp_path, ending, position, junk, truncate):
    path = saved(Image.fromarray(ramp()), tmp_path / f"a.{ending}")
    data = path.read_bytes()
    path.write_bytes(data[:position] + junk + (b"" if truncate else data[position + len(junk) :]))
    try:
        assert read(path).shape == (1, 3, 4, 6)
    except UserError as error:
        assert path.name in error.message


@pytest.mark.parametrize(
    ("color_type", "pixels", "key"),
    [
        (0, [[0x8080], [0x8081]], [0x8081]),
        (2, [[0x8080] * 3, [0x8080, 0x8080, 0x8081]], [0x8080, 0x8080, 0x8081]),
        (4, [[0x8080, 0xFFFF], [0, 0]], None),
        (6, [[0x8080] * 3 + [0xFFFF], [0] * 4], None),
    ],
)
def test_a_16_bit_png_is_blended_onto_white(tmp_path, color_type, pixels, key):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 2, 1, 16, color_type, 0, 0, 0),
        **({b"tRNS": np.array(key, ">u2").tobytes()} if key else {}),
        b"IDAT": zlib.compress(b"\0" + np.array(pixels, ">u2").tobytes()),
        b"IEND": b"",
    }
    framed = (
        struct.pack(">I", len(v)) + k + v + struct.pack(">I", zlib.crc32(k + v)) for k, v in chunks.items()
    )
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    assert read(tmp_path / "a.png", shape=(1, 3, 1, 2)).tolist() == [[[[128, 255]]] * 3]
