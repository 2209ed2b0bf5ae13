"""The peer of a pleura round: stock `flower-superlink` and `flower-supernode` under TLS, on loopback.

The app sends one flat array, which is Flower's best case, and each node returns it a little changed.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from pleura_coordinator.state.certificate_authority import CertificateAuthority
from pleura_shared.identity import own_key
from processes import free_port
from support import is_open, wait_for

APP = """
import json, pathlib, time
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()

@client.train()
def train(message, context):
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord([weights + np.random.default_rng().random(1, np.float32)])
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}), reply_to=message)

@server.main()
def main(grid, context):
    config, ends = context.run_config, []
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=config["nodes"], min_available_nodes=config["nodes"])
    start = ArrayRecord([np.zeros(config["weights"], np.float32)])
    strategy.start(grid, start, config["rounds"], evaluate_fn=lambda *_: ends.append(time.monotonic()))
    pathlib.Path(config["out"]).write_text(json.dumps(np.diff(ends).tolist()))
"""
PROJECT = """
[project]
name = "echo"
version = "1.0.0"
description = "Returns its weights"
dependencies = []

[tool.flwr.app]
publisher = "benchmark"
components = {{ serverapp = "echo:server", clientapp = "echo:client" }}
config = {{ nodes = {nodes}, rounds = {rounds}, weights = {weights}, out = "{out}" }}
"""
CONNECTION = """
[superlink]
default = "local"

[superlink.local]
address = "127.0.0.1:{port}"
root-certificates = "{authority}"
"""


def round_seconds(work, nodes, rounds, weights):
    (app := work / "app").mkdir(parents=True)
    authority, port, out = CertificateAuthority(work), free_port(), work / "seconds.json"
    (work / "server.crt").write_bytes(authority.certify_server("127.0.0.1", own_key(work / "server.key").public_key()))
    (app / "echo.py").write_text(APP)
    (app / "pyproject.toml").write_text(PROJECT.format(nodes=nodes, rounds=rounds, weights=weights, out=out))
    (work / "config.toml").write_text(CONNECTION.format(port=port, authority=authority.certificate_file))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"FLWR_HOME": str(work), "PATH": path}
    environment |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

    with ExitStack() as running, (work / "log").open("w") as log:

        def begin(*words):
            process = subprocess.Popen(list(map(str, words)), env=environment, stdout=log, stderr=log)
            running.callback(process.wait)
            running.callback(process.terminate)

        tls = "--ssl-certfile", work / "server.crt", "--ssl-keyfile", work / "server.key"
        tls += "--ssl-ca-certfile", authority.certificate_file
        begin("flower-superlink", "--port", port, "--disable-runtime-dependency-installation", *tls)
        wait_for(lambda: is_open(port))
        link = "--superlink", f"127.0.0.1:{port}", "--root-certificates", authority.certificate_file
        for _ in range(nodes):
            begin("flower-supernode", *link, "--port", free_port())
        time.sleep(5)
        subprocess.run(["flwr", "run", app, "local"], env=environment, stdout=log, stderr=log, check=True)
        wait_for(out.exists, 60 * rounds)
    return json.loads(out.read_text())
