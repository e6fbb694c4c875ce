"""NVIDIA's assembler, and what it reports."""

import os
import re
import subprocess
from typing import NamedTuple
from unittest import mock

import pytest
from cuda.emulator import toolkit_file

from simjac._engine.backends.cuda import handler, selftest


class Usage(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int


def assemble(text, card="sm_90"):
    if (program := toolkit_file("bin/ptxas")) is None:
        pytest.skip("NVIDIA's ptxas is not installed")
    command = [program, f"-arch={card}", "-v", "--warning-as-error", "-o", os.devnull, "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    number = lambda pattern, part: int((re.search(pattern, part) or [0, 0])[1])
    patterns = r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes smem"
    return [
        Usage(part.split("'")[0], *[number(pattern, part) for pattern in patterns])
        for part in done.stderr.split("Compiling entry function '")[1:]
    ]


def lowered_for_cuda(jitted, *args):
    """(PTX, launches) of each kernel in the program."""
    with mock.patch.object(selftest, "PLATFORM", "cuda"):
        text = jitted.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return [handler.unpack(code.encode()) for code in re.findall(r'\bcode = "([^"]*)"', text)]
