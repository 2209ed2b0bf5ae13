import subprocess
import sys

import pytest

from support import pleura


def test_help_loads_no_networks():
    check = "import sys, pleura.cli; sys.exit(bool({'torch', 'flwr', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
    assert "simulate" in pleura("--help")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "{}/none"], "no model file"),
        (["node", "status", "--home", "{}"], "No site has joined"),
        (["coordinator", "invite", "a", "--home", "{}"], "No coordinator is set up"),
        (["segment", "{}/none", "--out", "{}/out"], "not a folder"),
    ],
)
def test_a_mistake_gets_one_clear_line(tmp_path, arguments, message):
    printed = pleura(*(argument.format(tmp_path) for argument in arguments), status=1)
    assert message in printed
    assert printed.count("\n") == 1
