"""One question to each of several sites, outside the rounds."""

import time
from collections.abc import Collection, Iterator
from contextlib import closing

from pleura_coordinator.training import active_run
from pleura_coordinator.training.active_run import DEADLINE_SECONDS, ActiveRun
from pleura_coordinator.transport.messaging import Exchange
from pleura_shared.protocol.messages import Instruction, Reply

_GRACES = 3  # a site that is started again must read its films first


def survey(run: ActiveRun, sites: Collection[str], asked: Instruction) -> Iterator[tuple[str, Reply]]:
    """Yields each answer as it comes. It waits a minute for a site that is offline, and an hour for one at work."""
    began = last_at_work = time.monotonic()
    waiting = set(sites)
    with closing(Exchange(run.sites, lambda site: asked.with_history(run.history(site)))) as exchange:
        while waiting := waiting & run.sites.roster.read().members.keys():
            run.tick()
            if exchange.advance(waiting):
                last_at_work = time.monotonic()
            for site in sorted(waiting & exchange.replies.keys()):
                waiting.remove(site)
                yield site, exchange.replies[site]
            now = time.monotonic()
            if now - last_at_work > _GRACES * active_run.GRACE_SECONDS or now - began > DEADLINE_SECONDS:
                return
