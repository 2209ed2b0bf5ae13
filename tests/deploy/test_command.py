import os
import shlex
import subprocess
import sys

import pytest
from typer.main import get_command

from pleura.cli import app
from support import COMMAND, parse, pleura


def test_help_and_planning_load_no_networks():
    check = "import sys, pleura.cli, pleura_coordinator.admin.planning\n"
    check += "sys.exit(bool({'torch', 'flwr', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
    assert "simulate" in pleura("--help")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["segment", __file__, "--out", "{}/out"], "Give the one that holds it"),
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


def test_every_command_has_an_example_that_is_valid():
    def walk(command):
        yield command
        for child in getattr(command, "commands", {}).values():
            yield from walk(child)

    for command in walk(get_command(app)):
        lines = [line.strip() for line in command.epilog.splitlines() if line.startswith("  pleura ")]
        assert lines, command.name
        for line in lines:
            assert parse(shlex.split(line)[1:])


def test_the_shell_completes_commands_and_options():
    for words, expected in (("pleura node st", "status"), ("pleura segment --sh", "--shard")):
        asked = {"_PLEURA_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": "2"}
        assert subprocess.check_output(COMMAND, env=os.environ | asked, text=True).split() == [expected]
