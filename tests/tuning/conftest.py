import pytest


@pytest.fixture(autouse=True)
def no_real_nvml(monkeypatch, tmp_path):
    """Tuning loads only the library that this names, so no test here can reach a real GPU."""
    monkeypatch.setenv("GPUSCOPE_NVML_LIBRARY", str(tmp_path / "no-such-nvml.so"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
