import os

__version__ = os.environ.get("STANDIN_TORCH_VERSION", "2.11.0+cu130")
