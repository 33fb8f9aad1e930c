"""Keeps the chain going while its commands are killed, its server restarted and its tables migrated."""

import random
import signal
import statistics
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from tests import strays
from tests.postgres_server import running_server
from tests.soak import shop
from tests.soak.chain import Chain
from tests.soak.jobs import megabytes, open_files
from tests.toolkit import eventually

_TICK_SECONDS = 0.1
_GROWTH, _SLACK = 1.5, {"MB": 64, "open files": 10, "stray files": 100}
_KILLED = {-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM}
_ENDINGS = {0, 75, *_KILLED}
_PASSAGES = 60


@dataclass
class Knobs:
    seed: int = 1
    kills: int = 1000
    rate: int = 40  # transactions a second
    lifetime: float = 3.0  # the mean seconds that a command works before it is killed
    restart_every: int = 60  # kills
    migrate_every: int = 25


def soak(rtdw, knobs, say=print):
    with running_server() as server:
        chain = Chain(rtdw, server, knobs.seed, knobs.rate)
        chain.set_up()
        run = _Run(chain, server, knobs, say)
        try:
            run.kill_at_random()
            assert min(chain.done.values()) >= knobs.kills // 100, f"too little got through: {chain.done}"
            for job in (chain.traffic, *chain.victims):
                job.stop()
            chain.check_at_rest()
            eventually(chain.has_copied_all)
        finally:
            for job in run.jobs:
                job.stop()
    rtdw.run("sweep")
    left = [*strays.in_warehouse(rtdw.warehouse), *strays.drafts(rtdw.folder), *chain.temporary.glob("rtdw*")]
    assert not left, left
    run.assert_flat()
    say(f"Passed: {run.summary()}.")
    return run.kills


class _Run:
    def __init__(self, chain, server, knobs, say):
        self._chain, self._server, self._knobs, self._say = chain, server, knobs, say
        self._random, self._migrations = random.Random(knobs.seed), shop.migrations()
        self.jobs = [chain.traffic, chain.spared, *chain.victims]
        self.kills, self._gauges = Counter(), defaultdict(list)

    def kill_at_random(self):
        knobs, victims = self._knobs, self._kills()
        for count in range(1, knobs.kills + 1):
            self.kills[next(victims)] += 1
            self._chain.check_consumers()
            self._measure()
            if count % knobs.migrate_every == 0:
                self._chain.source.execute(next(self._migrations))
            if count % knobs.restart_every == 0:
                self._server.stop(self._random.choice(["fast", "immediate"]))
                self._server.start()
            if count % 50 == 0:
                self._say(f"{time.strftime('%X')} {self.summary()}")

    def summary(self):
        counts = {"kills": self.kills.total(), "transactions": self._chain.batch_system.journal.total()}
        return ", ".join(f"{count} {what}" for what, count in (counts | self._chain.done).items())

    def assert_flat(self):
        """The last quarter of the run against the second, by which all has warmed up."""
        for (name, unit), values in sorted(self._gauges.items()):
            if quarter := len(values) // 4:
                early, late = map(statistics.median_high, (values[quarter : 2 * quarter], values[-quarter:]))
                self._say(f"{name}: {early}, then {late} {unit}")
                assert quarter < 25 or late <= early * _GROWTH + _SLACK[unit], f"{name} leaks"

    def _kills(self):
        """Keep the jobs running, and give the name of each command as it is killed."""
        while True:
            time.sleep(_TICK_SECONDS)
            for job in self.jobs:
                if (ended := job.reap()) and job is not self._chain.traffic:
                    statuses, messages = ended
                    is_sound = {*statuses} <= _ENDINGS and ": unexpected " not in messages
                    assert is_sound and job is not self._chain.spared, f"{job.name}: {statuses} {messages}"
                    if killed := [index for index, status in enumerate(statuses) if status in _KILLED]:
                        yield job.commands[killed[0]][0]
                if job.is_due:
                    job.start(self._doom(job))
                elif job.has_outlived():
                    how = signal.SIGKILL if self._random.random() < 0.9 else signal.SIGTERM
                    self._random.choice(job.processes).send_signal(how)
                    job.lifetime = None

    def _doom(self, job):
        """A run dies at a random moment or, since few of those fall in a commit, at a random fault point."""
        if job not in self._chain.victims:
            return {}
        job.lifetime = self._random.expovariate(1 / self._knobs.lifetime) * len(job.commands)
        passage = self._random.randint(1, _PASSAGES)
        return {"RTDW_FAULT": f"*@{passage}=kill"} if self._random.random() < 0.4 else {}

    def _measure(self):
        for job in (self._chain.spared, *self._chain.victims):
            for process in job.at_work():
                name = f"{job.name}: {Path(process.args[0]).name}"
                self._gauges[name, "MB"].append(megabytes(process.pid))
                self._gauges[name, "open files"].append(len(open_files(process.pid)))
        left = [*strays.in_warehouse(self._chain.rtdw.warehouse), *self._chain.temporary.iterdir()]
        self._gauges["folders", "stray files"].append(len(left))
