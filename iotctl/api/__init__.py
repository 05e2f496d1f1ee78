"""The public functions, which hold every default and all validation of the commands.

The command line imports these modules for `--help`, so each function imports heavy libraries in
its body. It does so after validating its options and before reading its input: an invalid option
then fails immediately, and the stages of a pipe load their libraries concurrently.
"""
