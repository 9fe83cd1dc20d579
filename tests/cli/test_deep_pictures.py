"""Pictures whose samples are not of 8 bits: each is read rightly, or refused with the cause."""

import struct
import zlib

import numpy as np
import pytest

from convgen import SpecError
from convgen.cli import pictures
from convgen.frontends.spec.header import Image as Preparation

LEVELS = np.array([[0, 1, 300, 4095, 40_000, 65_535]])
SHARES = LEVELS / 65_535


def png(row, width, bits, kind=0, clear=()):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    head = chunk(b"IHDR", struct.pack(">IIBB3x", width, 1, bits, kind))
    transparency = chunk(b"tRNS", np.array(clear, ">u2").tobytes()) if clear else b""
    pixels = chunk(b"IDAT", zlib.compress(b"\0" + bytes(row)))
    return b"\x89PNG\r\n\x1a\n" + head + transparency + pixels + chunk(b"IEND", b"")


def tiff(row, photometric=1, deflate=False, **more):
    """One row, in the array's type and byte order. `more` are tags, as in t258=12."""
    order = ">" if row.dtype.byteorder == ">" else "<"
    data = zlib.compress(row.tobytes()) if deflate else row.tobytes()
    tags = {256: row.size, 257: 1, 258: 8 * row.itemsize, 259: 8 if deflate else 1, 262: photometric, 273: 8}
    tags |= {279: len(data), 339: "uif".index(row.dtype.kind) + 1}
    tags |= {int(name[1:]): value for name, value in more.items()}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, tags[tag]) for tag in sorted(tags))
    head = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return head + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def read(folder, content):
    (folder / "picture").write_bytes(content)
    return pictures.prepare(folder / "picture", Preparation(resize=False), (1, 3, 1, 6)).tensor[0]


READ = {
    "16-bit PNG": (png(LEVELS.astype(">u2"), 6, 16), SHARES),
    "a transparent value": (
        png(LEVELS.astype(">u2"), 6, 16, clear=[300]),
        np.where(LEVELS == 300, 1, SHARES),
    ),
    "a transparent zero": (png(LEVELS.astype(">u2"), 6, 16, clear=[0]), np.where(LEVELS, SHARES, 1)),
    "with alpha": (png(np.array([300, 65_535, 0, 300], ">u2"), 2, 16, 4), [[300 / 65_535, 1 - 300 / 65_535]]),
    "4 bits and a transparent value": (png([0x35], 2, 4, clear=[3]), [[1, 1 / 3]]),
    "2 bits and a transparent value": (png([0b00011011], 4, 2, clear=[1]), [[0, 1, 2 / 3, 1]]),
    "16-bit TIFF": (tiff(LEVELS.astype("<u2")), SHARES),
    "big-endian": (tiff(LEVELS.astype(">u2"), deflate=True), SHARES),
    "white is zero": (tiff(LEVELS.astype("<u2"), 0), 1 - SHARES),
    "8 bits whose white is zero": (tiff(np.uint8([0, 51]), 0), [[1, 0.8]]),
    "floats": (tiff(SHARES.astype(">f4")), SHARES),
    "floats whose white is zero": (tiff(SHARES.astype("<f4"), 0), 1 - SHARES),
    "12-bit TIFF": (tiff(np.uint8([0xFF, 0xF3, 0x33, 0]), t256=2, t258=12), [[1, 0.2]]),
    "16-bit PGM": (b"P5 6 1 65535\n" + LEVELS.astype(">u2").tobytes(), SHARES),
    "10-bit PGM": (b"P2 2 1 1000\n200 1000\n", [[0.2, 1]]),
}
REFUSED = {
    "signed 32-bit integers have no known range": tiff(np.int32([0, 255])),
    "picture: 32-bit integers have no known range": tiff(np.uint32([0, 255])),
    "signed 16-bit": tiff(np.int16([0, 255])),
    "signed 8-bit": tiff(np.int8([-1, 1])),
    "values have no known range": tiff(np.float32([0, 255])),
    "compressed big-endian floats": tiff(np.array([0.5, 1], ">f4"), deflate=True),
    "separate planes": tiff(LEVELS.astype("<u2"), 2, t256=2, t277=3, t284=2),
    "transparent colour of 16 bits": png(LEVELS.astype(">u2"), 2, 16, 2, clear=[0, 1, 300]),
    "kind of pixel": tiff(SHARES),
}


@pytest.mark.parametrize("kind", READ)
def test_read_rightly(tmp_path, kind):
    content, grey = READ[kind]
    np.testing.assert_allclose(read(tmp_path, content), [grey] * 3, rtol=0, atol=1e-6)


@pytest.mark.parametrize("cause", REFUSED)
def test_refused_with_the_cause(tmp_path, cause):
    with pytest.raises(SpecError, match=cause):
        read(tmp_path, REFUSED[cause])
