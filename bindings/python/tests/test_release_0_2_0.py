"""The programs of 0.2.0's manual still run."""

import re
from pathlib import Path

import pytest
from conftest import Programs

PAGE = Path(__file__).parents[3] / "tests/samples/0.2.0/python.md"
PROGRAMS = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
OUTPUTS = ["[b'from worker:0'] [0.25]\n", "jobs/7 b'done'\n", "saved part 0\nsaved part 1\n", ""]


@pytest.mark.parametrize(("code", "output"), list(zip(PROGRAMS, OUTPUTS, strict=True)))
def test_a_program_of_the_released_manual(programs: Programs, code: str, output: str) -> None:
    assert programs.run(code) == output
