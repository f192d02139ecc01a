"""What the figures were taken on."""

import os
import platform
import re
from pathlib import Path

import psutil


def hardware() -> str:
    described = Path("/proc/cpuinfo")
    model = described.exists() and re.search(r"^model name\s*: (.+)$", described.read_text(), re.MULTILINE)
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB;"
        f" {platform.system()}, Python {platform.python_version()}"
    )


def load_average() -> str:
    return f"{os.getloadavg()[0]:.1f}"
