"""A storm of seeded faults over two runners. benchmarks/chaos.py runs its long form."""

import math
import random
import signal
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress

import optuna
import psutil
from objectives import TRAINING, story
from yard import COMMAND, Yard, is_gone, wait_until

# It trains slowly while the file `storm` exists, and ever more slowly once the storm has lasted
# longer than planned. So the study outlasts the faults on any machine.
SCRIPT = (
    TRAINING.replace("trial.number, epoch, file", "trial.number, epoch, os.getpid(), file")
    .replace("time.sleep(STEP_SECONDS)", "dawdle()")
    .replace("patience=2", "patience=None")
    + """
def dawdle():
    try:
        overrun = (time.time() - os.path.getmtime("storm")) / float(os.environ["STORM_SECONDS"])
    except FileNotFoundError:
        return
    time.sleep(STEP_SECONDS * max(1, overrun) ** 2)
"""
)


class Storm:
    """Each fault is a method. ``outage`` and ``partition`` are context managers that cause one."""

    def __init__(
        self,
        yard,
        *,
        seed,
        workers,
        outage,
        lease_seconds,
        outage_seconds,
        partition=None,
        hosts=({}, {}),
    ):
        self.yard, self.faults = yard, Counter()
        self._random, self._workers = random.Random(seed), workers
        self._outage, self._partition, self._hosts = outage, partition, hosts
        self._lease_seconds, self._outage_seconds = lease_seconds, outage_seconds
        self._runners = []

    def run(
        self, faults, *, trials, step_seconds, seconds=math.inf, pause=False, through_optimize=False
    ):
        """Returns the study's story, and that of the same study undisturbed and unpruned."""
        yard = self.yard
        flags = ("--trials", trials, "--seed", 1, "--no-tensorboard")
        self._flags = (*flags, "--pause") if pause else (*flags, "--pruner", "none")
        self._variables = {"STEP_SECONDS": str(step_seconds), "STORM_SECONDS": str(seconds)}
        with closing(Yard(yard.dir / "calm")) as calm:
            self._prepare(calm, trials)
            calm("run", "tune.py", *flags, "--pruner", "none")
            expected = story(calm.trials())
        self._prepare(yard, trials)
        self._through_optimize = through_optimize
        options = {"trials": trials, "workers": self._workers, "lease_timeout": self._lease_seconds}
        options |= {"pause": True} if pause else {"pruner": "none"}
        call = f"trialyard.optimize(tune.objective, study='tune', seed=1, **{options})"
        yard.write("main.py", f"import trialyard, tune\n{call}")
        (yard.dir / "storm").touch()
        self._runners = [self._start(0), self._start(1)]
        for runner in self._runners:
            self._await_joining(runner)
        for fault in self._random.sample(faults, len(faults)):
            getattr(self, fault)()
            self.faults[fault] += 1
        (yard.dir / "storm").unlink()
        for runner in self._runners:
            assert "Traceback" not in runner.finish(seconds=1800).err, runner.err
        return story(yard.trials()), expected

    def kill_worker(self):
        worker = self._busy_worker(self._runners)
        worker.kill()
        wait_until(lambda: is_gone(worker))

    def kill_runner(self):
        self._restart(signal.SIGKILL, -signal.SIGKILL)

    def terminate_runner(self):
        self._restart(signal.SIGTERM, 143)

    def freeze_runner(self):
        runner = self._random.choice(self._runners)
        self._busy_worker([runner])
        frozen = [psutil.Process(runner.pid), *runner.descendants()]
        with _signalled(frozen, signal.SIGSTOP, then=signal.SIGCONT):
            time.sleep(2.5 * self._lease_seconds)

    def crash_database(self):
        self._busy_worker(self._runners)
        with self._outage():
            time.sleep(self._outage_seconds)

    def cut_network(self):
        self._busy_worker(self._runners[1:])
        with self._partition():
            time.sleep(2.5 * self._lease_seconds)

    def _prepare(self, yard, trials):
        yard.write("tune.py", SCRIPT)
        (yard.dir / "runs").mkdir()
        (yard.dir / "ledger").touch()
        study = optuna.create_study(storage=yard.url, study_name="tune")
        for number in range(trials):
            study.enqueue_trial({"width": 4 + number % 29, "lr": 0.01 * (1 + number % 7)})

    def _start(self, index):
        host = self._hosts[index]
        if self._through_optimize:
            return self.yard.start("main.py", program=[sys.executable], env=self._variables)
        return self.yard.start(
            *("run", "tune.py", *self._flags, "--workers", self._workers),
            *("--lease-timeout", self._lease_seconds),
            program=[*host["prefix"], *COMMAND] if "prefix" in host else None,
            env=self._variables | host.get("env", {}),
        )

    def _await_joining(self, runner):
        """A database that is unreachable at the start is an error, not an outage."""
        wait_until(lambda: "Study 'tune'" in runner.err or runner.poll() is not None)

    def _restart(self, number, code):
        index = self._random.randrange(2)
        self._busy_worker([self._runners[index]])
        self._runners[index].send_signal(number)
        self._runners[index].finish(code)
        self._runners[index] = self._start(index)
        self._await_joining(self._runners[index])

    def _busy_worker(self, runners):
        """One that has ended an epoch: three deaths without one fail a trial, as they should."""

        def busy():
            for runner in runners:
                assert runner.poll() is None, f"a runner ended too soon:\n{runner.err[-3000:]}"
            epochs = Counter(pid for _, _, pid in self.yard.ledger())
            workers = (worker for runner in runners for worker in runner.descendants())
            return [w for w in workers if epochs[w.pid] >= 2 and not is_gone(w)]

        return self._random.choice(wait_until(busy, "a busy worker"))


@contextmanager
def _signalled(processes, number, *, then):
    def send(number):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    send(number)
    try:
        yield
    finally:
        send(then)
