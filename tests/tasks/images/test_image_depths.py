"""Images of more than 8 bits are read for what they hold, or refused."""

import struct
import zlib

import numpy as np
import pytest

from onnxgrad import DataError, Images

from .image_support import classifier, fed, pixels, trainer_of, write

GREY = np.stack([pixels(0, (6, 8)), pixels(1, (6, 8)) // 8]) / 255  # the second is dark
MODEL = classifier("N, 1, 6, 8")


def deep_folder(folder, dtype, white):
    for name, grey in zip("ab", GREY, strict=True):
        write(folder / name / "0.tif", (grey * white + (dtype[0] != "f") / 2).astype(dtype))
    return folder


@pytest.mark.parametrize(
    "dtype, white", [("u2", 65535), ("u2", 255), ("i4", 255), ("i4", 65535), ("f4", 1), ("f4", 255)]
)
def test_the_folder_shows_its_scale(tmp_path, dtype, white):
    folder = deep_folder(tmp_path, dtype, white)
    np.testing.assert_allclose(fed(MODEL, folder)[:, 0], GREY, atol=1e-6)


@pytest.mark.parametrize("dtype, white", [("u2", 4095), ("i4", 2**24), ("f4", 1.5), ("f4", 0.01)])
def test_another_scale_is_given_once_and_then_recorded(tmp_path, dtype, white):
    folder, trainer = deep_folder(tmp_path, dtype, white), trainer_of(MODEL)
    with pytest.raises(DataError, match=r"0\.tif.*--white-level"):
        trainer.fit(folder)
    trainer.fit(Images(folder, white_level=white), 1)
    np.testing.assert_allclose(fed(trainer, folder)[:, 0], GREY, atol=2e-4)


def test_what_would_be_black_is_refused(tmp_path):
    folder, trainer = deep_folder(tmp_path / "16", "u2", 65535), trainer_of(MODEL)
    trainer.fit(folder, 1)
    with pytest.raises(DataError, match="do not suit a white level of 65535"):
        trainer.evaluate(deep_folder(tmp_path / "8", "i4", 255))
    write(folder / "b/1.tif", pixels(0, (6, 8)).astype("i4"))
    with pytest.raises(DataError, match=r"1\.tif .* different scales"):
        fed(MODEL, folder)
    write(folder / "b/1.tif", np.full((6, 8), -5, "i4"))
    with pytest.raises(DataError, match="values from -5"):
        fed(MODEL, folder)


def write_16_bit_colour(path, values):
    """Pillow cannot write such a PNG."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(f">I{len(x)}sI", len(x) - 4, x, zlib.crc32(x)) for x in chunks)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def test_16_bit_colour_must_fill_its_range(tmp_path):
    model, colour = classifier("N, 6, 8, 3"), pixels().astype(int)
    write_16_bit_colour(tmp_path / "a/0.png", colour * 257)
    np.testing.assert_allclose(fed(model, tmp_path)[0], colour / 255, atol=1e-6)
    for scale in (1, 16):
        write_16_bit_colour(tmp_path / "a/0.png", colour * scale)
        with pytest.raises(DataError, match="16-bit colour"):
            fed(model, tmp_path)
