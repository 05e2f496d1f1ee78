"""A minimal Debian system in a directory, which runs in a network namespace without a route out.

Nothing can be downloaded there, so the root is prepared with local copies of what the installer
fetches: Debian packages in apt's cache, wheels for pip, and an archive of this Python for uv.
"""

import hashlib
import json
import platform
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.conftest import ROOT

PYTHON_PREFIX = Path(sys._base_executable).resolve().parents[1]
PYTHON = f"/usr/local/lib/python/bin/{Path(sys._base_executable).resolve().name}"
UV_CATALOGUE = "/srv/downloads/pythons.json"
CACHED_PACKAGES = "ethtool iproute2 logrotate tcpdump python3-venv prometheus-node-exporter"
# Process 1 of the root. When it is killed, so is every other process, and the mounts disappear.
INIT_SCRIPT = """
mount --bind "$0" "$0"
mount -t proc proc "$0/proc"
mount -t sysfs -o ro sysfs "$0/sys"
unshare --cgroup mount -t cgroup2 -o ro cgroup2 "$0/sys/fs/cgroup" # journald requires one
mount -t tmpfs -o mode=755 tmpfs "$0/run"
mount -t tmpfs -o size=64m tmpfs "$0/tmp"
exec chroot "$0" bash -c 'echo started; sleep infinity & wait'
"""


def run_host_command(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def build_root(root):
    """Create a Debian root with cron, sudo and the user pi in `root`, unless it is complete."""
    if (marker := root / "srv/downloads/complete").exists():
        return
    if not (root / "usr/sbin/cron").exists():
        packages = "--include=ca-certificates,cron,sudo,systemd"
        run_host_command("debootstrap", "--variant=minbase", packages, "bookworm", root)
    script = f"""
        apt-get update -qq
        apt-get install -qq --download-only --no-install-recommends {CACHED_PACKAGES}
        id pi || useradd --create-home --groups adm pi
        chmod 700 /home/pi
        echo 'pi ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/pi
        printf '[global]\\nno-index = true\\nfind-links = /srv/downloads\\n' >/etc/pip.conf
        : >/etc/resolv.conf
        ln -sf /run/systemd/journal/dev-log /dev/log
    """
    run_host_command("chroot", root, "sh", "-ec", script)
    group = f"--group={ROOT}/pyproject.toml:node"
    download = [sys.executable, "-m", "pip", "download", "-qd", marker.parent]
    run_host_command(*download, group, "hatchling", "onnxruntime", "uv")
    _add_python(root)
    marker.touch()


def _add_python(root):
    """Copy this Python to `root`, and list an archive of it in the format of uv's downloads."""
    prefix = root / Path(PYTHON).parents[1].relative_to("/")
    ignored = shutil.ignore_patterns("site-packages", "__pycache__")
    shutil.copytree(PYTHON_PREFIX, prefix, symlinks=True, ignore=ignored)
    with tarfile.open(path := root / "srv/downloads/python.tar.gz", "w:gz", compresslevel=1) as tar:
        # uv refuses an archive that has a link to an absolute path.
        tar.add(prefix, "python", filter=lambda file: None if file.linkname[:1] == "/" else file)
    entry = {
        **dict(zip(("major", "minor", "patch"), sys.version_info, strict=False)),
        "name": "cpython",
        "os": "linux",
        "libc": "gnu",
        "prerelease": "",
        "variant": None,
        "arch": {"family": platform.machine(), "variant": None},
        "url": "file:///srv/downloads/python.tar.gz",
        "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
    }
    key = f"cpython-{platform.python_version()}-linux-{platform.machine()}-gnu"
    (root / UV_CATALOGUE[1:]).write_text(json.dumps({key: entry}))


class RunningRoot:
    """The root `path`, whose process 1 has the id `init_pid` on the host."""

    def __init__(self, path, init_pid):
        self.path = path
        self._entry = ["nsenter", "-t", init_pid, "--mount", "--net", "--pid", "--root", "--wd"]
        self._entry += ["env", "-i", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", "HOME=/root"]

    def run_script(self, script, code=0):
        """Run the bash `script` as root, check its exit `code`, and return both of its outputs."""
        process = self.start_script(script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output = process.communicate()[0]
        assert code is None or process.returncode == code, output
        return output

    def start_script(self, script, **options):
        """Start the bash `script` as root, with the `options` of `subprocess.Popen`."""
        line = [*self._entry, "bash", "-ec", script]
        return subprocess.Popen(line, stdin=subprocess.DEVNULL, text=True, **options)

    def wait_for_text(self, script, text, timeout_s, interval_s=1):
        """Run `script` every `interval_s` until its output has `text`; return the seconds taken."""
        start_s = time.monotonic()
        while text not in (output := self.run_script(script, code=None)):
            assert time.monotonic() - start_s < timeout_s, output
            time.sleep(interval_s)
        return time.monotonic() - start_s


@contextmanager
def start_root(path, network_namespace):
    """Start the root `path` in the file `network_namespace`, with new mount and PID namespaces."""
    line = ["nsenter", f"--net={network_namespace}", "unshare", "--mount", "--pid", "--kill-child"]
    with subprocess.Popen(
        [*line, "sh", "-ec", INIT_SCRIPT, path], stdout=subprocess.PIPE
    ) as parent:
        try:
            assert parent.stdout.readline() == b"started\n"
            init_pid = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().strip()
            yield RunningRoot(path, init_pid)
        finally:
            parent.kill()
