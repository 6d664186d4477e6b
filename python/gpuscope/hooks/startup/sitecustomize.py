"""Python runs this as it starts, because `gpuscope record` put this folder on PYTHONPATH.

It starts the hooks, and then gives way to the `sitecustomize` that it hid, if there is one. Any
Python that the job starts reads it, however old, so it keeps to syntax that all of them know.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
try:
    if sys.hexversion >= 0x03080000 and "GPUSCOPE_HOOKS" in os.environ:
        __import__("_gpuscope_start")
finally:
    sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry) != _folder]
    _this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as _error:
        if getattr(_error, "name", __name__) != __name__:
            raise
    finally:
        # The import that is running this file expects to find a module there.
        sys.modules.setdefault(__name__, _this)
