"""Every Python sample in the manual runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import simjac as sj

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p)], ids=lambda page: page.name)
def test_samples_run(page, tmp_path):
    # In a process of its own, since a sample may register a rule.
    start = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
    start += "import jax; jax.config.update('jax_enable_x64', True)\n"
    script = tmp_path / "samples.py"
    script.write_text(start + "\n".join(samples(page)), "utf-8")
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in sj.__all__:
        for inner in getattr(getattr(sj, name), "__all__", [name]):
            assert re.search(rf"`(sj\.)?{inner}\b", reference), (name, inner)
