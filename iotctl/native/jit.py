"""The decorators for kernel functions. Only the compiling process imports this module."""

from collections.abc import Callable
from typing import Any, cast

import numba

# numba infers the actual types; a static type checker cannot see the fields of a record.
Record = Any
Array = Any

OUTLINED_KERNELS: list[Any] = []


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for other kernel functions to call, without Python or numba's runtime."""
    options: Any = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def outlined_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Do as `kernel`, but never inline `function`, which ordinary input does not reach.

    Inlined into a hot loop, such code would slow the common path by taking its registers.
    """
    dispatcher = kernel(function)
    OUTLINED_KERNELS.append(dispatcher)
    return dispatcher
