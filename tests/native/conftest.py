import pytest


@pytest.fixture(params=["host", "avx2"])
def cpu(request, monkeypatch):
    monkeypatch.setenv("SIMJAC_CPU", request.param)
