"""Text from bytes, however an editor or a shell saved them."""

import json

UNDECODED = "\ufffd"


def decode(content: bytes) -> tuple[str, bool]:
    """Text with plain line ends, and whether every byte was understood; the rest are UNDECODED."""
    encoding = json.detect_encoding(content)  # YAML has the same encodings as JSON, and marks them alike
    try:
        text, is_whole = content.decode(encoding), True
    except UnicodeDecodeError:
        text, is_whole = content.decode(encoding, errors="replace"), False
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Joining files leaves their byte-order marks at the starts of lines; DOS tools end a file with Ctrl-Z.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a"), is_whole
