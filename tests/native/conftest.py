import pytest
from platforms import needs_cpu


def pytest_itemcollected(item):
    item.add_marker(needs_cpu)


@pytest.fixture(params=["host", "avx2"])
def cpu(request, monkeypatch):
    monkeypatch.setenv("SIMJAC_CPU", request.param)
