import json
from pathlib import Path

import pytest
import standins


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench-libraries")
    (folder / "libnvidia-ml.so.1").symlink_to(standins.folder() / "libnvidia-ml.so.1")
    source = Path(__file__).with_name("sweeps_cuda.c")
    standins.compile_c(source, folder / "libcuda.so.1", "-shared", "-fPIC", f"-I{standins.SOURCES}")
    return folder


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUSCOPE_NVML_LIBRARY", str(tmp_path / "absent.so"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def gpu(monkeypatch, libraries, tmp_path):
    """Two stand-in GPUs. Number 0 draws 200 W, and number 1 draws 100 W."""
    monkeypatch.setenv("GPUSCOPE_NVML_LIBRARY", str(libraries / "libnvidia-ml.so.1"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries))
    monkeypatch.setenv("STANDIN_LOG", str(tmp_path / "launches"))


@pytest.fixture
def result_file(tmp_path):
    """Writes a result, from its measurements."""

    def write(name, *measurements, **machine):
        content = {"format": "gpuscope-bench", "version": 1, "measurements": measurements}
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps(content | {"machine": {"label": name} | machine}))
        return path

    return write
