"""The cache of the compiled kernel, and the checks around its calling convention."""

import os

import numpy as np
import pytest

from iotctl.capture import self_test
from iotctl.capture.dtypes import CURSOR, FRAME
from iotctl.capture.loader import METER_KERNEL
from iotctl.native import library


def test_kernel_cache_is_private_and_rebuilt_if_corrupt(tmp_path, monkeypatch):
    compilations = []
    monkeypatch.setattr(library, "_compile_kernel", lambda _: compilations.append(1) or b"code")
    (tmp_path / "shared/iotctl").mkdir(parents=True)
    (tmp_path / "shared/iotctl").chmod(0o777)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "shared"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert (
        library._get_object_code(METER_KERNEL, False)
        == library._get_object_code(METER_KERNEL, False)
        == b"code"
    )
    (cache_file,) = tmp_path.glob("**/*.o")
    assert (cache_file.parent.name, len(compilations)) == (f"iotctl-{os.getuid()}", 1)
    cache_file.write_bytes(cache_file.read_bytes()[:-1])
    assert (library._get_object_code(METER_KERNEL, False), len(compilations)) == (b"code", 2)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([np.zeros(8, np.int64)], "has dtype int64"),
        ([np.zeros(8, np.uint8)[::2]], "contiguous"),
        ([np.zeros((2, 4), np.uint8)], "one-dimensional"),
        ([], "takes 3 arrays"),
    ],
)
def test_arrays_of_another_layout_are_rejected(arrays, message):
    with pytest.raises(TypeError, match=message):
        METER_KERNEL.call_function("scan_records", np.zeros(1, CURSOR), *arrays, np.zeros(1, FRAME))


def test_self_test_rejects_wrong_answer(monkeypatch):
    kernel = METER_KERNEL.load_kernel()
    self_test.verify_kernel(kernel)
    call_function = kernel.call_function

    def drop_last_frame(name, *arrays):
        *others, last = arrays
        return call_function(name, *others, last[:1] if name == "feed_frames" else last)

    monkeypatch.setattr(kernel, "call_function", drop_last_frame)
    with pytest.raises(RuntimeError, match="expected"):
        self_test.verify_kernel(kernel)
