"""What the YAML reader gives, as bytes and back."""

import msgspec

from reconciler.repo.reading.source import Null

_NULL = 1


def encode_null(value: Null) -> msgspec.msgpack.Ext:
    return msgspec.msgpack.Ext(_NULL, value.encode())


def decode_null(code: int, data: memoryview) -> Null:
    return Null(data, "utf-8")


pack = msgspec.msgpack.Encoder(enc_hook=encode_null).encode
unpack = msgspec.msgpack.Decoder(ext_hook=decode_null).decode
