"""Read and write the text entries that a model file stores beside its graph.

A TorchScript file is a zip archive, and an ONNX file is a protobuf message. Neither torch nor the
onnx package is imported: they take longer to load than a small capture takes to score.
"""

import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

ONNX_METADATA_FIELD = 14  # ModelProto.metadata_props
KEY_FIELD, VALUE_FIELD = 1, 2  # of one metadata entry
VARINT, LENGTH_DELIMITED = 0, 2  # the protobuf wire types that a ModelProto uses
MAX_VARINT_BYTES = 10


@dataclass(frozen=True)
class ZipContainer:
    """A TorchScript archive: the `members` that hold the graph, and extra files as `entries`."""

    members: dict[str, bytes]
    entries: dict[str, str]

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Read the archive `content`. Raise `ValueError` if it is invalid or fails a CRC."""
        members, entries = {}, {}
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                root = archive.namelist()[0].partition("/")[0]
                if f"{root}/data.pkl" not in archive.namelist():
                    raise ValueError("the archive has no data.pkl")
                for name in archive.namelist():
                    if name.startswith(prefix := f"{root}/extra/"):
                        entries[name.removeprefix(prefix)] = archive.read(name).decode()
                    else:
                        members[name] = archive.read(name)
        # A corrupt header can also claim encryption, or an unknown method of compression.
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            IndexError,
            OSError,
            RuntimeError,
        ) as error:
            raise ValueError(error) from error
        return cls(members, entries)

    def iter_graph_bytes(self) -> Iterator[bytes]:
        """Yield everything that defines the graph."""
        for name, data in self.members.items():
            yield from (name.encode(), data)

    def serialize(self, entries: Mapping[str, str]) -> bytes:
        """Return the archive with `entries` as its extra files."""
        root = next(iter(self.members)).partition("/")[0]
        extra_files = {f"{root}/extra/{name}": text.encode() for name, text in entries.items()}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in (self.members | extra_files).items():
                archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()


@dataclass(frozen=True)
class OnnxContainer:
    """An ONNX model: the encoded `fields` that hold the graph, and its metadata as `entries`."""

    fields: list[memoryview]
    entries: dict[str, str]

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Read the model `content`. Raise `ValueError` if it is not a protobuf message."""
        fields, entries = [], {}
        for number, payload, encoded_field in _iter_fields(memoryview(content)):
            if number == ONNX_METADATA_FIELD:
                texts = {field: str(text, "utf-8") for field, text, _ in _iter_fields(payload)}
                entries[texts.get(KEY_FIELD, "")] = texts.get(VALUE_FIELD, "")
            else:
                fields.append(encoded_field)
        return cls(fields, entries)

    def iter_graph_bytes(self) -> Iterator[memoryview]:
        """Yield everything that defines the graph."""
        return iter(self.fields)

    def serialize(self, entries: Mapping[str, str]) -> bytes:
        """Return the model with `entries` as its metadata."""
        metadata = [
            _encode_field(
                ONNX_METADATA_FIELD,
                _encode_field(KEY_FIELD, name.encode()) + _encode_field(VALUE_FIELD, text.encode()),
            )
            for name, text in entries.items()
        ]
        return b"".join([*self.fields, *metadata])


def _iter_fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Yield the number, the payload and the whole encoding of each field of `message`."""
    start = 0
    while start < len(message):
        tag, offset = _read_varint(message, start)
        number, wire_type = divmod(tag, 8)
        value, end = _read_varint(message, offset)
        if wire_type == LENGTH_DELIMITED:
            offset, end = end, end + value
        if not number or wire_type not in (VARINT, LENGTH_DELIMITED) or end > len(message):
            raise ValueError(f"invalid protobuf field at offset {start}")
        yield number, message[offset:end], message[start:end]
        start = end


def _read_varint(message: memoryview, offset: int) -> tuple[int, int]:
    """Return the integer at `offset` in `message`, and the offset after it."""
    value = 0
    for index, byte in enumerate(message[offset : offset + MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError(f"invalid protobuf integer at offset {offset}")


def _encode_field(number: int, payload: bytes) -> bytes:
    """Return the length-delimited field `number`, which is below 16, that holds `payload`."""
    header, length = bytearray([8 * number + LENGTH_DELIMITED]), len(payload)
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + payload
