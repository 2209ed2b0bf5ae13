"""The product as users get it: installed outside the checkout, and through its service files."""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
import yaml

from pleura_shared.model.card import read_card
from support import ROOT, needs, parse, read_results

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def installed(source, folder):
    """A way to run that copy's command. The dependencies are this environment's."""
    target = folder / "site-packages"
    subprocess.run([*PIP, "install", "--no-deps", "--target", target, source], check=True)
    outside = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(target)}, "text": True}
    where = "import pleura, pleura_coordinator as c, pleura_node as n, pleura_shared as s; print(pleura, c, n, s)"
    assert subprocess.check_output([sys.executable, "-c", where], **outside).count(str(target)) == 4
    return lambda *words: subprocess.check_output([target / "bin" / "pleura", *words], **outside)


def test_the_demo_from_a_wheel_of_the_files_that_the_dockerfile_copies(tmp_path):
    for line in re.findall(r"^COPY (?!--)(.*)", (ROOT / "deploy" / "Dockerfile").read_text(), re.M):
        *sources, target = line.split()
        (destination := tmp_path / target.strip("/")).mkdir(parents=True, exist_ok=True)
        for source in (ROOT / name for name in sources):
            shutil.copytree(source, destination, dirs_exist_ok=True) if source.is_dir() else shutil.copy(
                source, destination
            )
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path / "source"], check=True)
    pleura, demo = installed(next(tmp_path.glob("*.whl")), tmp_path), tmp_path / "pleura-demo"

    printed = pleura("demo")
    assert str(demo / "results" / "report.html") in printed
    at_the_start, federated = map(float, re.search(r"was (\S+) at the start, (\S+) after", printed).groups())
    assert federated > at_the_start
    assert sum(bool(row["seg"]) for row in read_results(demo / "results").values()) >= 10
    assert len(read_card(demo / "adapted.safetensors").totals()) == 3
    assert "0 skipped" in pleura("segment", demo / "hospitals" / "recipient" / "images", "--out", "again")
    assert (tmp_path / "site-packages" / "pleura_coordinator" / "admin" / "status_page.html").exists()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a clone")
def test_segmenting_from_a_git_url(tmp_path, phantom_site):
    assert "0 skipped" in installed(f"git+{ROOT.as_uri()}", tmp_path)(
        "segment", phantom_site / "images", "--out", "out"
    )


def test_every_library_that_is_imported_is_declared():
    def normal(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    declared = set(map(normal, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]))
    imported = set()
    for path in ROOT.glob("[cdns]*/pleura*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [one.name for one in node.names] if isinstance(node, ast.Import) else []
            imported |= {
                name.partition(".")[0] for name in ([node.module] if isinstance(node, ast.ImportFrom) else names)
            }
    providers = packages_distributions()
    outside = {name for name in imported - sys.stdlib_module_names if not name.startswith("pleura")}
    assert [name for name in outside if not declared & set(map(normal, providers[name]))] == []


def test_the_containers_run_valid_commands_and_not_as_root():
    services = yaml.safe_load((ROOT / "deploy" / "compose.yaml").read_text())["services"]
    assert {parse(service["command"]) for service in services.values()} == {"coordinator serve", "node join"}
    assert parse(services["coordinator"]["healthcheck"]["test"][2:]) == "coordinator status"
    assert re.findall(r"^USER (.*)", (ROOT / "deploy" / "Dockerfile").read_text(), re.M) == ["10001"]


@needs("systemd-analyze")
@pytest.mark.parametrize("unit", sorted((ROOT / "deploy" / "systemd").iterdir()), ids=lambda path: path.name)
def test_a_unit_is_valid(unit, tmp_path):
    text = unit.read_text()
    assert parse(shlex.split(re.search(r"^ExecStart=\S+(.*)", text, re.M)[1]))
    (tmp_path / unit.name).write_text(text.replace("/opt/pleura/bin/pleura", sys.executable))
    checked = subprocess.run(["systemd-analyze", "verify", tmp_path / unit.name], capture_output=True, text=True)
    assert (checked.returncode, [line for line in checked.stderr.splitlines() if unit.name in line]) == (0, [])
