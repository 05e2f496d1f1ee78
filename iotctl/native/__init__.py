"""Compile numba functions once, cache their machine code, and call it without importing numba.

Importing numba and loading its own cache takes longer than most commands. A child process
therefore compiles each kernel, and later runs load the object code with llvmlite alone. This
depends on numba's private calling convention, so the child verifies a known answer before it
returns the code, and every call is checked against the declared signature.
"""
