"""The packet loop, written in numba. Only the compiling process imports it; see `iotctl.native`.

The kernel neither allocates nor raises: all of its state is in the records of `capture.dtypes`.
"""
