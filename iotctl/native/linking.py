"""Link a kernel's object code into this process, and call its entry points."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

# The name of each entry point, and the dtype of each of its arguments.
type Signatures = Mapping[str, Sequence[np.dtype[Any]]]


class CompiledKernel:
    """A kernel's `object_code`, whose entry points have `signatures`. Calls release the GIL."""

    def __init__(self, object_code: bytes, signatures: Signatures) -> None:
        self._signatures = signatures
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        self._functions = {
            name: ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * (2 + 7 * len(dtypes)))(
                self._engine.get_function_address(f"iotctl_{name}")
            )
            for name, dtypes in signatures.items()
        }

    def call_function(self, name: str, *arrays: NDArray[Any]) -> int:
        """Call the entry point `name` with `arrays`, and return its result."""
        _check_arguments(name, arrays, self._signatures[name])
        # In numba's convention a function returns a status and passes its result and exception
        # by reference. An array is seven words: two owner pointers (null here), size, item size,
        # address, shape and stride.
        result, exception = ctypes.c_int64(), ctypes.c_void_p()
        words = [
            word
            for a in arrays
            for word in (0, 0, len(a), a.itemsize, a.ctypes.data, len(a), a.itemsize)
        ]
        if self._functions[name](ctypes.byref(result), ctypes.byref(exception), *words):
            raise IndexError(f"the kernel function {name} used an index out of bounds")
        return result.value


def _check_arguments(
    name: str, arrays: Sequence[NDArray[Any]], dtypes: Sequence[np.dtype[Any]]
) -> None:
    """Raise `TypeError` unless `arrays` have the `dtypes` and layout that `name` requires."""
    if len(arrays) != len(dtypes):
        raise TypeError(f"{name} takes {len(dtypes)} arrays, not {len(arrays)}")
    for number, (array, dtype) in enumerate(zip(arrays, dtypes, strict=True), 1):
        if array.dtype != dtype:
            raise TypeError(f"array {number} of {name} has dtype {array.dtype}, not {dtype}")
        if array.ndim != 1 or not array.flags.carray:
            raise TypeError(
                f"array {number} of {name} must be one-dimensional, contiguous, aligned "
                "and writable"
            )


def create_target_machine() -> Any:
    """Return an LLVM target machine for this CPU."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=3,
        jit=True,
    )
