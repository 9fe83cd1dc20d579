import json
import struct

import ml_dtypes
import numpy as np
import pytest

import convgen

SPEC = {"input": [1, 2], "layers": [{"name": "fc", "op": "linear", "out_features": 1, "bias": False}]}
TYPES = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": ml_dtypes.bfloat16, "BOOL": bool}
TYPES |= {f"{kind.upper()}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}


def save(path, name, array):
    entry = {"dtype": name, "shape": array.shape, "data_offsets": [0, array.nbytes]}
    header = json.dumps({"fc.weight": entry}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + array.tobytes())
    return path


@pytest.mark.parametrize("name", TYPES)
def test_safetensors_of_every_real_dtype(tmp_path, name):
    path = save(tmp_path / "w.safetensors", name, np.array([[0, 1]], TYPES[name]))
    assert convgen.compile(SPEC, path, device="emulator")(np.float32([[5, 7]])) == 7


@pytest.mark.parametrize(
    ("name", "dtype", "cause"),
    [("F8_E4M3", "u1", "quantised"), ("F8_E5M2", "u1", "quantised"), ("C64", "c8", "real")],
)
def test_other_safetensors_are_refused(tmp_path, name, dtype, cause):
    with pytest.raises(convgen.SpecError, match=cause):
        convgen.compile(
            SPEC, save(tmp_path / "w.safetensors", name, np.ones((1, 2), dtype)), device="emulator"
        )


@pytest.mark.parametrize("dtype", [">f4", ">f8", np.longdouble, ">i2"])
def test_npz_of_rare_dtypes(tmp_path, dtype):
    np.savez(tmp_path / "w.npz", **{"fc.weight": np.array([[0, 1]], dtype)})
    assert convgen.compile(SPEC, tmp_path / "w.npz", device="emulator")(np.float32([[5, 7]])) == 7
