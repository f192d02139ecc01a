"""Compares output with a file in the repo. `UPDATE_GOLDEN=1 make test` writes the files anew."""

import os


def assert_golden(path, text):
    if os.environ.get("UPDATE_GOLDEN"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")
