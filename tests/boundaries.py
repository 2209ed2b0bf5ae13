"""A site's home, questioned through its boundary with no network between."""

import shutil

from pleura_node.federation import admin
from pleura_node.federation.boundary import Boundary
from pleura_node.federation.home import NodeHome
from pleura_node.privacy.events import Limits
from pleura_node.privacy.ledger import Ledger
from pleura_shared.protocol import wire
from pleura_shared.protocol.messages import REPLY


def new_home(home):
    home.mkdir()
    Ledger.create(home / "ledger.sqlite", "north", ("lungs",), Limits(budget=2.5))
    return home


def ask(home, instruction, patients=(), **options):
    """Each call is a freshly started node."""
    node = Boundary(NodeHome(home), NodeHome(home).ledger(), patients, None, **options)
    return wire.decode(REPLY, node.answer(wire.encode(instruction)))


def spent(home):
    return admin.status(home)["epsilon_spent"]


def restore(backup, home):
    shutil.rmtree(home)
    shutil.copytree(backup, home)
