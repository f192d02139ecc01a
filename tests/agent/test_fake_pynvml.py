"""Holds the fake to the real module, and the agent's code to both."""

import inspect
import re
from pathlib import Path

import pynvml

from reconciler.agent import gpus
from tests.support.fake_pynvml import FakeNvml

FAKED = [name for name in vars(FakeNvml) if name.startswith("nvml")]


def test_each_faked_function_has_the_real_signature():
    fake = FakeNvml([])
    ours = {name: inspect.signature(getattr(fake, name)) for name in FAKED}
    assert ours == {name: inspect.signature(getattr(pynvml, name)) for name in FAKED}


def test_each_name_that_the_agent_uses_is_real_and_each_function_is_faked():
    source = "".join(path.read_text() for path in Path(gpus.__file__).parent.glob("*.py"))
    used = set(re.findall(r"\b(?:api|pynvml)\.(\w+)", source))
    assert [name for name in used if not hasattr(pynvml, name)] == []
    assert {name for name in used if inspect.isfunction(getattr(pynvml, name))} == set(FAKED)
