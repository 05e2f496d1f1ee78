"""An `iotctl` executable that forks from a process in which the libraries are already imported.

The manual's examples start about a hundred commands, which would spend most of their time importing
torch and scikit-learn. Each command still runs in its own process, with the caller's standard
streams, working directory and environment.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module

PRELOADED_MODULES = (
    *("torch", "xgboost", "imblearn.over_sampling", "sklearn.ensemble", "shap", "onnx"),
    *("matplotlib.figure", "polars", "pyarrow.parquet", "rich.table", "iotctl.cli.main"),
)
CLIENT = """#!{python} -IS
import json, os, socket, sys
server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
server.connect({address!r})
socket.send_fds(server, [json.dumps([sys.argv, os.getcwd(), dict(os.environ)]).encode()], [0, 1, 2])
sys.exit(int(server.recv(16)))
"""


@contextmanager
def start_fork_server(bin_directory):
    """Create `iotctl` in `bin_directory`, and serve it until the block ends."""
    address = str(bin_directory / "socket")
    client = bin_directory / "iotctl"
    client.write_text(CLIENT.format(python=sys.executable, address=address))
    client.chmod(0o755)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen(64)
        server = subprocess.Popen([sys.executable, "-P", __file__], stdin=listener)
    try:
        yield
    finally:
        server.kill()
        server.wait()


def serve_requests():
    """Accept connections on the socket that is standard input, and fork for each."""
    listener = socket.socket(fileno=os.dup(0))
    for name in PRELOADED_MODULES:
        import_module(name)
    while True:
        connection, _ = listener.accept()
        if not os.fork():
            message, descriptors, _, _ = socket.recv_fds(connection, 1 << 20, 3)
            if not (command_pid := os.fork()):
                execute_request(*json.loads(message), descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            exit_code = os.waitstatus_to_exitcode(os.waitpid(command_pid, 0)[1])
            connection.send(b"%d" % exit_code)
            os._exit(0)
        connection.close()


def execute_request(arguments, working_directory, environment, descriptors):
    """Run one command line in this process, and exit."""
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.argv = arguments
    os.chdir(working_directory)
    os.environ.update(environment)
    import_module("iotctl.cli.main").main()


if __name__ == "__main__":
    serve_requests()
