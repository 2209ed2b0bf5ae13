"""Seconds and peak memory of each command and Python entry, start-up included: small, usual and ten times the usual."""

import os
import secrets
import subprocess
import time
from contextlib import ExitStack

import pydicom
from common import arguments, as_dicom, fresh, labelled, linked, measured, peak_so_far
from pydicom import uid
from pynetdicom import AE, evt

from pleura_coordinator.admin.planning import MIN_ROUNDS as ROUNDS
from pleura_coordinator.admin.sites import invite
from pleura_coordinator.state.home import CoordinatorHome
from pleura_coordinator.state.runs import RunFolder, RunState
from pleura_node.privacy.events import Charged, Limits, Sent, Trained
from pleura_node.privacy.ledger import Ledger
from pleura_node.privacy.witness import FOLDER_VARIABLE
from pleura_shared.model.card import STARTING_WEIGHTS
from pleura_shared.protocol.messages import Plan, Update
from processes import free_port
from support import COMMAND, is_open, wait_for

ARRAYS = """
import itertools, pathlib, sys, numpy, pleura, pydicom
from PIL import Image
folder, out = map(pathlib.Path, sys.argv[1:])
def pairs():
    for path in sorted(folder.glob("images/*")):
        film, mask = (numpy.asarray(Image.open(one)) for one in (path, folder / "lungs" / f"{path.stem}.png"))
        yield film, {"lungs": mask}
"""
ONE_BY_ONE = "one = pleura.Segmenter()\nfor path in folder.iterdir(): one.segment(pydicom.dcmread(path)).masks"


def new_plan():
    return Plan(run=secrets.token_hex(8), epsilon=1, rounds=ROUNDS, sample_rate=0.2, noise_multiplier=4, count_noise=20)


def node_home(work, runs):
    if not (home := work / f"node-{runs}").exists():
        home.mkdir()
        ledger = Ledger.create(home / "ledger.sqlite", "north", ("lungs",), Limits(budget=100))
        for plan in (new_plan() for _ in range(runs)):
            with ledger.transaction() as tx:
                tx.add(Charged(plan=plan, epsilon=1, epsilon_at_small_delta=1.3, noised_patients=100))
                for number in range(1, ROUNDS + 1):
                    update = Update(run=plan.run, number=number, noised_patients=100, weights=os.urandom(1_210_000))
                    tx.add(Trained(run=plan.run, number=number, sha256=(sha256 := tx.keep_update(update))))
                    tx.add(Sent(kind="masked", run=plan.run, number=number, sha256=sha256, size=1))
    return home


def coordinator_command(work, sites, *words):
    """With so many sites invited, and as many past runs."""
    home = fresh(work / "hub")
    serve = [*COMMAND, "coordinator", "serve", "--host=127.0.0.1", "--port=0", f"--home={home}"]
    with subprocess.Popen(serve, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: CoordinatorHome(home).is_serving)
            for number in range(sites):
                invite(home, str(number))
                (path := home / "runs" / f"{number + 1:06}").mkdir(parents=True)
                RunFolder(path).write(RunState(plan=new_plan(), epsilon=1, min_sites=1, phase="cancelled"))
            return measured("-m", "pleura", "coordinator", *words, "--home", home)
        finally:
            server.kill()


def listen(films, out):
    """From its start until the last SEG is back."""
    start, port, back, segs = time.monotonic(), free_port(), free_port(), []
    pacs = AE("PACS")
    for sop_class in (uid.SegmentationStorage, uid.ComprehensiveSRStorage):
        pacs.add_supported_context(sop_class)
    datasets = list(map(pydicom.dcmread, films.iterdir()))
    for kind in {(one.SOPClassUID, one.file_meta.TransferSyntaxUID) for one in datasets}:
        pacs.add_requested_context(*kind)

    def received(event):
        segs.extend([None] * (event.request.AffectedSOPClassUID == uid.SegmentationStorage))
        return 0

    with ExitStack() as running:
        pacs.start_server(("127.0.0.1", back), block=False, evt_handlers=[(evt.EVT_C_STORE, received)])
        running.callback(pacs.shutdown)
        options = "--out", out, f"--port={port}", "--allow=PACS", f"--send-to=PACS@127.0.0.1:{back}"
        running.callback((process := subprocess.Popen([*COMMAND, "listen", *options], stderr=subprocess.DEVNULL)).kill)
        wait_for(lambda: is_open(port))
        association = pacs.associate("127.0.0.1", port)
        assert all(association.send_c_store(one).Status == 0 for one in datasets)
        association.release()
        wait_for(lambda: len(segs) == len(datasets), 900)
        return time.monotonic() - start, peak_so_far(process)


def cases(options):
    """By name: the three sizes, and a function from a size to its seconds and gigabytes."""
    work = options.work

    def out():
        return fresh(work / "timed") / "out"

    def dicom(count):
        films = sorted((as_dicom(options, "shenzhen", 500) / "images").iterdir())
        return linked(films, work / f"dicom-{count}", count)

    def command(*words):
        return measured("-m", "pleura", *words)

    def python(statement, folder):
        return measured("-c", ARRAYS + statement, folder, out())

    def sites(patients):
        return [labelled(work, patients, seed) for seed in range(3)]

    films, few, runs = (1, 20, 200), (1, 5, 50), (1, 4, 40)
    return {
        "--help": ((1,), lambda _: command("--help")),
        "inspect": ((1,), lambda _: command("inspect", STARTING_WEIGHTS)),
        "download": ((1,), lambda _: command("download", "--out", out())),
        "demo": ((1,), lambda _: command("demo", "--out", out())),
        "segment": (films, lambda n: command("segment", dicom(n), "--out", out())),
        "coordinator plan": ((1,), lambda _: command("coordinator", "plan", "--patients=250,250,250")),
        "export": ((1,), lambda _: command("export", "--out", out().with_suffix(".onnx"))),
        "listen": (films, lambda n: listen(dicom(n), out())),
        "translate": (
            films,
            lambda n: command("translate", dicom(n), "--model", STARTING_WEIGHTS, "--to=phantoms", "--out", out()),
        ),
        "evaluate": ((1, 200, 2000), lambda n: command("evaluate", labelled(work, n))),
        "adapt": (few, lambda n: command("adapt", labelled(work, n), "--out", out())),
        "simulate": ((20, 200, 2000), lambda n: command("simulate", *sites(n), "--rounds=3", "--out", out())),
        "pretrain": ((1, 20, 200), lambda n: command("pretrain", f"--steps={n}", "--out", out())),
        "audit": ((20, 200, 2000), lambda n: command("audit", f"--trials={n}")),
        "node check": ((1, 200, 2000), lambda n: command("node", "check", labelled(work, n))),
        **{
            f"node {name}": (runs, lambda n, name=name: command("node", name, "--home", node_home(work, n)))
            for name in ("status", "log", "verify", "resume")
        },
        **{
            f"coordinator {words[0]}": ((1, 5, 50), lambda n, words=words: coordinator_command(work, n, *words))
            for words in (["status"], ["invite", "new"], ["revoke", "0"])
        },
        "Segmenter.segment": (films, lambda n: python(ONE_BY_ONE, dicom(n))),
        "pleura.segment_folder": (films, lambda n: python("pleura.segment_folder(folder, out)", dicom(n))),
        "pleura.evaluate": ((1, 200, 2000), lambda n: python("pleura.evaluate(pairs())", labelled(work, n))),
        "pleura.adapt": (few, lambda n: python("pleura.adapt(pairs(), out)", labelled(work, n))),
    }


def main():
    parser = arguments(__doc__)
    parser.add_argument("--only", action="append", help="a name from the first column; may be repeated")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    os.environ[FOLDER_VARIABLE] = str(options.work / "witness")
    for name, (sizes, run) in cases(options).items():
        if name in (options.only or [name]):
            cells = ["{:.1f} s, {:.2f} GB".format(*run(size)) for size in sizes]
            print(f"| `{name}` | {', '.join(map(str, sizes))} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
