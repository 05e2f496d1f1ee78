"""The directory of `detect --state`: one JSON document, and a checkpoint of each flow meter.

Replacing the document is the only commit, so a run that is killed leaves a consistent state.
"""

import fcntl
import json
import secrets
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from iotctl.capture.checkpoint import Arrays
from iotctl.detection.spool.migration import migrate_v1_state
from iotctl.errors import IotctlError
from iotctl.io.atomic import open_atomic
from iotctl.table.recipe import Json, check_version

FORMAT_VERSION = 2
DOCUMENT_NAME = "state.json"
LOCK_NAME = "lock"
METER_PATTERN = "meter-*.npz"


@dataclass(frozen=True)
class StateDirectory:
    """Reads and writes the files in the state directory at `path`."""

    path: Path

    def read_document(self) -> Json | None:
        """Return state.json in the current format, or None before the first commit."""
        try:
            document: Json = json.loads((self.path / DOCUMENT_NAME).read_bytes())
            version = document.pop("version")
            check_version(version, FORMAT_VERSION, f"the state in {self.path}")
            if version == 1:
                document = migrate_v1_state(document)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self.create_corruption_error(DOCUMENT_NAME) from error
        return document

    def commit_document(self, document: Json, meter_files: Collection[str]) -> None:
        """Replace state.json with `document`, then delete the checkpoints not in `meter_files`."""
        with self._open_file(DOCUMENT_NAME) as file:
            file.write(json.dumps({"version": FORMAT_VERSION, **document}).encode())
        self.remove_stale_files(meter_files)

    def remove_stale_files(self, meter_files: Collection[str]) -> None:
        """Delete temporary files, and the checkpoints whose names are not in `meter_files`."""
        for pattern in (METER_PATTERN, f".{METER_PATTERN}.*.tmp", f".{DOCUMENT_NAME}.*.tmp"):
            for path in self.path.glob(pattern):
                if path.name not in meter_files:
                    path.unlink()

    def write_meter(self, arrays: Arrays) -> str:
        """Write the `arrays` of a flow meter to a new checkpoint file, and return its name."""
        name = METER_PATTERN.replace("*", secrets.token_hex(6))
        # np.savez_compressed uses a level that is several times slower and saves little more.
        with (
            self._open_file(name) as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            for key, array in arrays.items():
                with archive.open(f"{key}.npy", "w") as member:
                    np.save(member, array, allow_pickle=False)
        return name

    def read_meter(self, name: str) -> Arrays:
        """Return the arrays in the checkpoint file `name`."""
        try:
            with np.load(self.path / name, allow_pickle=False) as archive:
                return dict(archive)
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise self.create_corruption_error(name) from error

    def create_corruption_error(self, name: str) -> IotctlError:
        """Return the error for the unreadable state file `name`."""
        return IotctlError(
            f"{self.path / name} is corrupt; empty {self.path} to read the spool from its start"
        )

    @contextmanager
    def _open_file(self, name: str) -> Iterator[IO[bytes]]:
        """Open the file `name` for an atomic write. An `OSError` names the state directory."""
        try:
            with open_atomic(self.path / name) as file:
                yield file
        except OSError as error:
            error.filename = str(self.path)
            raise


@contextmanager
def lock_state(path: Path) -> Iterator[StateDirectory | None]:
    """Create and lock the state directory `path`. Yield None if another run holds the lock.

    The operating system releases the lock of a process that has died.
    """
    path.mkdir(mode=0o700, parents=True, exist_ok=True)  # it reveals which hosts communicate
    with (path / LOCK_NAME).open("ab") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            directory = None
        else:
            directory = StateDirectory(path)
        yield directory
