"""Installs the hooks, as `hooks.environment` asked.

They are loaded by path and under a name of their own, since this Python may have no gpuscope, or
another version of it.
"""

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader

NAME = "_gpuscope_hooks"


def start() -> None:
    folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    loader = SourceFileLoader(NAME, os.path.join(folder, "__init__.py"))
    hooks = sys.modules[NAME] = type(sys)(NAME)
    hooks.__spec__ = ModuleSpec(NAME, loader, origin=loader.path, is_package=True)
    hooks.__file__, hooks.__path__, hooks.__package__ = loader.path, [folder], NAME
    loader.exec_module(hooks)
    hooks.install(os.environ["GPUSCOPE_COLLECTOR"], **hooks.wanted(os.environ))


if NAME not in sys.modules:
    try:
        start()
    except Exception as error:
        os.write(2, f"gpuscope: tensors are not recorded in this process: {error!r}\n".encode())
