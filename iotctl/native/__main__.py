"""Compile the kernel named on the command line, verify it, and write its object code to stdout."""

import sys
from collections.abc import Sequence
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core.codegen import JITCPUCodegen

from iotctl.native.jit import OUTLINED_KERNELS
from iotctl.native.linking import CompiledKernel, create_target_machine


def compile_entry_point(dispatcher: Any, dtypes: Sequence[np.dtype[Any]]) -> Any:
    """Return an LLVM module whose only exported symbol is `dispatcher`, for arrays of `dtypes`."""
    dispatcher.compile(numba.int64(*(numba.from_dtype(dtype)[::1] for dtype in dtypes)))
    (overload,) = dispatcher.overloads.values()
    module = llvm.parse_assembly(overload.library.get_llvm_str())
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration:
            symbol.linkage = "internal"
    function = module.get_function(overload.fndesc.mangled_name)
    function.name, function.linkage = f"iotctl_{dispatcher.__name__}", "external"
    return module


def prevent_inlining(module: Any) -> None:
    """Mark the `OUTLINED_KERNELS` of the LLVM `module` as rarely called and not to be inlined."""
    names = {
        overload.fndesc.mangled_name
        for dispatcher in OUTLINED_KERNELS
        for overload in dispatcher.overloads.values()
    }
    for function in module.functions:
        if function.name in names:
            function.add_function_attribute("noinline")
            function.add_function_attribute("cold")


def main() -> None:
    """Link and optimize all entry points, and write the object code if it passes the self-test."""
    # Only numba's LLVM IR is used. Keeping the modules from its execution engine saves generating
    # machine code for each function and all of its callees, which takes a quarter of the time.
    for method_name in ("_add_module", "set_env"):
        setattr(JITCPUCodegen, method_name, lambda *_: None)
    library = resolve_name(sys.argv[1])
    entry_points = import_module(library.entry_module)
    module, *other_modules = (
        compile_entry_point(getattr(entry_points, name), dtypes)
        for name, dtypes in library.signatures.items()
    )
    for other_module in other_modules:
        module.link_in(other_module)
    prevent_inlining(module)
    # The parent disables numba's optimizer: one pass over the linked module is faster, and
    # inlines more.
    machine = create_target_machine()
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.inlining_threshold = 1000
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    object_code = machine.emit_object(module)
    resolve_name(library.self_test)(CompiledKernel(object_code, library.signatures))
    with open(1, "wb", closefd=False) as pipe:
        pipe.write(object_code)


if __name__ == "__main__":
    main()
