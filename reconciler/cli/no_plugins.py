"""Keeps pydantic from looking for plugins in every installed package: a sixth of a small `validate`.

PYDANTIC_DISABLE_PLUGINS would stop the search but not the imports for it, and local jobs would inherit it.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_LOADER = "pydantic.plugin._loader"


def skip_pydantic_plugins() -> None:
    sys.modules.setdefault(_LOADER, _NoPlugins(_LOADER))


class _NoPlugins(ModuleType):
    def get_plugins(self) -> tuple[()]:
        return ()

    def __getattr__(self, name: str) -> Any:
        """A release of pydantic that wants more of the module gets the real one."""
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(_LOADER) is self:
            del sys.modules[_LOADER]
        return getattr(importlib.import_module(_LOADER), name)
