"""The share of a run for which a large site only waits for its slots to end. Run it while the machine is busy."""

import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from common import arguments, labelled

from pleura.process import reuse_freed_memory
from pleura_coordinator.admin.planning import choose_settings
from pleura_coordinator.training.rounds import TRANSLATING_EVERY
from pleura_node.federation.site_films import read_site
from pleura_node.privacy import reply_timing
from pleura_node.privacy.gains import Scorer, private_gains
from pleura_node.privacy.mechanism import noised_count, private_step
from pleura_node.training.objective import Objective
from pleura_node.training.teacher import Teacher
from pleura_shared.model.file import Model
from pleura_shared.protocol.accounting import calibrate
from pleura_shared.protocol.messages import STEPS


def timed(part):
    """Its seconds at work, and those that it would have waited."""
    began, waits = time.monotonic(), []
    with mock.patch.object(reply_timing, "time", SimpleNamespace(monotonic=time.monotonic, sleep=waits.append)):
        part()
    working = time.monotonic() - began
    print(f"The {part.__name__}: {working:.0f} s at work, and waits of", *(f"{wait:.1f}" for wait in waits))
    return np.array([working, sum(waits)])


def main():
    parser = arguments(__doc__)
    parser.add_argument("--films", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=9, help="how many of the run's rounds to take")
    options = parser.parse_args()
    site = read_site(labelled(options.work, options.films), options.work / "cache")
    patients, start = site.cohort.patients(), Model.load()
    settings = choose_settings([len(patients)] * 3, 1)
    plan = calibrate("0" * 16, 1, settings.rounds, settings.sample_rate)
    network, teacher = start.grown(start.card.structures, ("here", "there")), Teacher(start)
    structures, count, schedule = start.card.structures, noised_count(len(patients), plan), reply_timing.Schedule()

    def rounds():
        for number in range(options.rounds):
            translating = number % TRANSLATING_EVERY == 0
            objective = Objective(network, structures, site.declared, teacher, 0, translating=translating)
            with schedule.step_slot(objective, plan, count):
                private_step(objective, patients, plan, count)

    def gains():
        scorer = Scorer(teacher, [network] * len(STEPS), structures, dict.fromkeys(site.declared, 10.0))
        with schedule.scoring_slot(scorer, plan, count):
            private_gains(scorer, patients, plan.gain_noise)

    reuse_freed_memory()
    torch.set_num_threads(1)
    whole_run = options.rounds / plan.rounds * timed(gains) + timed(rounds)
    print(f"{len(patients)} patients: idle for {whole_run[1] / whole_run.sum():.1%} of a run of {plan.rounds} rounds")


if __name__ == "__main__":
    main()
