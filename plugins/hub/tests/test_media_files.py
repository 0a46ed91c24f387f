import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import etx
from etx_plugin_hub.model import BUILTIN
from etx_plugin_hub.readers import audio, files, images

PHOTO = Image.open(BUILTIN / "cat.jpg")
GREY = PHOTO.convert("L")


def chunk(data):
    return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))


def deep_colour(path, scale):
    """Pillow writes no colour in 16 bits."""
    rows = b"".join(b"\0" + (row.astype(np.uint16) * scale).astype(">u2").tobytes() for row in np.asarray(PHOTO))
    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", *PHOTO.size, 16, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND"))


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PHOTO.rotate(90, expand=True).save(path, exif=exif, quality=95)


@pytest.mark.parametrize(
    ("name", "save", "expected"),
    [
        ("grey.PNG", GREY.save, GREY),
        ("deep.png", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257).save, GREY),
        ("dark.png", Image.fromarray(np.asarray(GREY).astype(np.uint16) // 8 * 257).save, GREY.point(lambda v: v // 8)),
        ("bytes.png", Image.fromarray(np.asarray(GREY).astype(np.uint16)).save, GREY),
        ("unit.tif", Image.fromarray(np.asarray(GREY, np.float32) / 255).save, GREY),
        ("floats.tif", GREY.convert("F").save, GREY),
        ("colour.png", lambda path: deep_colour(path, 257), PHOTO),
        ("alpha.png", PHOTO.convert("RGBA").save, PHOTO),
        ("clear.png", Image.new("RGBA", (4, 4)).save, Image.new("RGB", (4, 4), "white")),
        ("palette.gif", PHOTO.quantize().save, PHOTO),
        ("cmyk.JPG", PHOTO.convert("CMYK").save, PHOTO),
        ("turned.jpeg", rotated, PHOTO),
    ],
)
def test_images_as_a_viewer_shows_them(tmp_path, name, save, expected):
    save(tmp_path / name)
    (image,) = images.read(tmp_path / name)
    assert np.abs(np.asarray(image, float) - np.asarray(expected.convert("RGB"))).mean() < 4


@pytest.mark.parametrize(
    ("name", "save"),
    [
        *((f"{bits}.png", Image.fromarray(np.asarray(GREY, np.uint16) << bits - 8).save) for bits in (10, 12, 14)),
        ("colour.png", lambda path: deep_colour(path, 16)),
        *(
            (f"{peak}.tif", Image.fromarray(np.linspace(low, peak, 64, dtype=np.float32).reshape(8, 8)).save)
            for low, peak in [(0, 0.02), (0, 1.05), (0, 4095), (-1, 1), (0, np.nan)]
        ),
    ],
)
def test_an_image_whose_white_is_unknown_is_not_read_as_black(tmp_path, name, save):
    save(tmp_path / name)
    with pytest.raises(etx.UsageError, match=f"(?s){name} has values from .*Save it in 8 bits"):
        list(images.read(tmp_path / name))


@pytest.mark.parametrize("keep", [0, 3000])
def test_an_unreadable_image_is_named(tmp_path, keep):
    (tmp_path / "cut.jpg").write_bytes((BUILTIN / "cat.jpg").read_bytes()[:keep])
    with pytest.raises(etx.UsageError, match="cut.jpg is not a readable image"):
        list(images.read(tmp_path / "cut.jpg"))


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(etx.UsageError, match="huge.png has more than 64,000,000 pixels"):
        list(images.read(tmp_path / "huge.png"))


def test_a_folder_is_nested_and_mixed_and_strays_are_named(tmp_path):
    for name in [f"{kind}/{index}.JPG" for kind in ("cats", "dogs") for index in range(20)] + ["a.txt", ".DS_Store"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "cats" / "loop").symlink_to(tmp_path)
    context = etx.Context()
    found = files.find(tmp_path, "images", images.SUFFIXES, context)
    assert len(found) == 40
    assert {path.parent.name for path in found[:10]} == {"cats", "dogs"}
    assert context.warnings == [f"1 file among the samples was left out, as not images. In {tmp_path.name}: a.txt."]
    with pytest.raises(etx.UsageError, match="takes audio"):
        files.find(tmp_path, "audio", audio.SUFFIXES, context)


def test_linked_folders_are_read_once_and_no_link_leads_out_by_a_cycle(tmp_path):
    for name in ("store/cats/1.jpg", "store/dogs/2.jpg", "store/other/3.jpg", "sets/held out/4.jpg", "sets/seen/.keep"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    links = {
        "sets/seen/cats": "store/cats",
        "sets/seen/cats again": "store/cats",
        "sets/seen/up": "sets",
        "store/cats/dogs": "store/dogs",
        "store/cats/up": "store",
        "store/dogs/cats": "store/cats",
        "alias": "sets/seen",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    for folder in ("sets/seen", "alias"):
        found = files.find(tmp_path / folder, "images", images.SUFFIXES, etx.Context())
        assert sorted(path.name for path in found) == ["1.jpg", "2.jpg"]
