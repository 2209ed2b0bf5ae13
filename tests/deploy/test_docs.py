"""The manual's commands and Python examples, run on phantoms in one folder."""

import re
import shlex
import shutil

import pytest
from typer.main import get_command

from pleura.cli import app
from pleura.phantom_sites import PhantomSite
from pleura_shared.phantom import Scanner
from processes import free_port
from support import ROOT, parse, shorten_adaptation, wait_for

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
# In the order that they can run, with options that make each short. `demo` is run from the wheel.
ORDER = {
    "coordinator serve": [],
    "coordinator plan": [],
    "coordinator invite": [],
    "node check": [],
    "node join": [],
    "coordinator run": ["--rounds=1", "--min-sites=1", "--anyway"],
    "coordinator status": [],
    "node status": [],
    "coordinator revoke": [],
    "simulate": ["--rounds=1"],
    "inspect": [],
    "export": [],
    "download": [],
    "adapt": [],
    "evaluate": [],
    "segment": [],
    "translate": [],
    "listen": [],
    "pretrain": ["--steps=1"],
}
SERVICES = {"coordinator serve": "Serving at", "node join": "Connected to", "listen": "Listening"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, site = tmp_path_factory.mktemp("manual"), PhantomSite(Scanner())
    for number, name in enumerate(("north", "south", "east", "labelled", "shenzhen", "montgomery", "five")):
        site.write(root / name, range(2 * number, 2 * number + (1 if name == "five" else 2)))
    for path in list(root.glob("five/*/*")):
        path.rename(path.with_stem("a"))
    shutil.copytree(root / "five" / "images", root / "export")
    (root / "export" / "notes.txt").write_text("Not a film.")
    return root


def test_the_commands_and_examples_run(folder, start, monkeypatch):
    monkeypatch.chdir(folder)
    lines = dict.fromkeys(re.findall(r"^    (?:\./run )?pleura (.*?)(?: +#.*)?$", MANUAL, re.M))
    local = {
        "federation.example.org": "127.0.0.1",
        "9443": str(free_port()),
        "/data/chests": "north",
        "[--json]": "--json",
    }
    local["PACS@127.0.0.1:4242"] = f"PACS@127.0.0.1:{free_port()}"
    commands = [[local.get(word, word) for word in shlex.split(line)] for line in lines if line != "demo"]
    assert len(commands) >= len(ORDER)

    token = ""
    for words in sorted(commands, key=lambda words: list(ORDER).index(parse(words))):
        name = parse(words)
        extra = (
            ORDER[name] + ["--episodes=1"] * ("--episodes" in words) + [f"--port={free_port()}"] * (name == "listen")
        )
        extra += [f"--home={name.split()[0]}-home"] * (" " in name and name != "coordinator plan")
        prepare = shorten_adaptation if name in ("adapt", "evaluate") else None
        command = start(*(token if word == "TOKEN" else word for word in words), *extra, prepare=prepare)
        if name in SERVICES:
            wait_for(lambda command=command, name=name: SERVICES[name] in command.err or not command.running)
            assert command.running, command.err
        else:
            assert command.wait(300) == 0, (words, command.err)
        token = command.out.strip() if name == "coordinator invite" else token

    shorten_adaptation(monkeypatch)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.S)), names)
    assert names["scores"]["structures"]["lungs"]["jaccard"]["mean"] > 85
    assert (folder / "a-seg.dcm").exists()


def test_each_command_and_option_that_is_named_in_passing_exists():
    for line in re.findall(r"`pleura ([^`]+)`", MANUAL):
        command, words = get_command(app), line.replace("[", "").replace("]", "").split()
        while hasattr(command, "commands") and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        known = {name for option in command.params for name in (*option.opts, *option.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= known, line


def test_each_link_leads_somewhere():
    for page in PAGES:
        for file, heading in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), file
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading
