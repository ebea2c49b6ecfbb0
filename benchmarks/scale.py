"""CPU time and memory at 1,000 and 10,000 stored trials, and the load that a worker makes.

    python benchmarks/scale.py

The peer is a stock Optuna process that loads the same study. It needs tmux and postgresql.
"""

import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import optuna
import psutil
from filled import fill, made_up_trials
from objectives import HOLD
from servers import Server
from yard import COMMAND, Yard, wait_until

MORE = 40
# Not getrusage: a child's peak memory there starts from its parent's.
PEAK = """
def peak_kib():
    return next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
"""
MEASURED = (
    PEAK
    + """
import atexit, runpy, sys, time
atexit.register(lambda: print(time.process_time(), peak_kib(), file=sys.stderr))
runpy.run_module("trialyard", run_name="__main__")
"""
)
SCRIPT = (
    HOLD
    + PEAK
    + """
def objective(trial):
    value = sum(trial.suggest_float(f"x{i}", 0, 1) for i in range(5))
    with open("ledger", "a") as ledger:
        print(time.process_time_ns(), peak_kib(), file=ledger)
    hold("idle")
    for step in range(1, 21):
        trial.report(value + 1 / step, step)
        trial.should_prune()
    return value
"""
)
STOCK = """
import optuna, sys, tune
optuna.logging.set_verbosity(optuna.logging.ERROR)
optuna.load_study(study_name="tune", storage=sys.argv[1]).optimize(tune.objective, int(sys.argv[2]))
"""
FIRST_STEP = """
import os, time, torch, trialyard

def objective(trial):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    def batches():
        yield torch.ones(2, 4), torch.ones(2, 1)
        print("first step after", time.time() - float(os.environ["BEGAN"]), flush=True)
    class Loader:
        __iter__ = staticmethod(batches)
    if trial is None:
        for x, y in Loader():
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        return
    val = [(torch.ones(2, 4), torch.ones(2, 1))]
    loss = torch.nn.functional.mse_loss
    return trialyard.fit(trial, model, optimizer, train=Loader(), val=val, loss=loss, epochs=1)
"""
OBSERVED = """
import os, time, trialyard

def objective(trial):
    value = sum(trial.suggest_float(f"x{i}", 0, 1) for i in range(5))
    with trialyard.observe(trial, epochs=20) as run:
        for epoch in run.epochs():
            time.sleep(1)
            with open("ledger", "a") as ledger:
                print(os.getpid(), file=ledger)
            run.report(value + 1 / epoch)
    return run.best
"""


def usage(yard, *arguments):
    seconds, memory = map(float, yard.python("-c", MEASURED, *arguments).err.split()[-2:])
    return f"{seconds:6.2f} s {memory / 1024:5.0f} MiB"


def joining(yard):
    (first, memory), *_, (last, _) = lines = yard.ledger()
    (yard.dir / "ledger").unlink()
    each = (last - lines[1][0]) / (len(lines) - 2) / 1e6
    return f"{first / 1e9:6.2f} s {memory / 1024:5.0f} MiB; one more trial {each:6.1f} ms"


def idle_supervisor(yard, trials):
    """Its live view is on a real terminal, and two workers are in the middle of their trials."""
    yard.hold("idle")
    tmux = ["tmux", "-S", str(yard.dir / "tmux")]
    run = shlex.join([*COMMAND, "run", "tune.py", "--workers", "2", "--trials", str(trials)])
    subprocess.run([*tmux, "new", "-d", "-x", "100", "-y", "30", run], cwd=yard.dir, env=yard.env)
    supervisor = yard.held("idle").parent()
    wait_until(lambda: len(yard.ledger()) == 2)
    time.sleep(5)
    share = supervisor.cpu_percent(interval=20)
    memory = supervisor.memory_info().rss / 2**20
    yard.release("idle")
    psutil.wait_procs([supervisor], 120)
    return f"{share:5.1f}% of a core, {memory:.0f} MiB"


def at_size(folder, stored):
    with closing(Yard(folder / str(stored))) as yard:
        yard.write("tune.py", SCRIPT)
        fill(yard.url, made_up_trials(stored), name="tune")
        print(f"{stored} trials")
        yard("run", "tune.py", "--trials", stored + MORE)
        print("  a worker joins     ", joining(yard))
        yard.python("-c", STOCK, yard.url, 10)
        print("  stock Optuna joins ", joining(yard))
        print("  status             ", usage(yard, "status"))
        print("  export             ", usage(yard, "export"))
        print("  idle live view     ", idle_supervisor(yard, stored + MORE + 12))


def first_step(folder):
    with closing(Yard(folder / "first")) as yard:
        yard.write("tune.py", FIRST_STEP)
        ours = ("-m", "trialyard", "run", "tune.py", "--direction=minimize", "--trials=1")
        times = {"trialyard run": [], "bare python": []}
        for repeat in range(3):
            commands = ((*ours, f"--study={repeat}"), ("-c", "import tune; tune.objective(None)"))
            for label, command in zip(times, commands, strict=True):
                done = yard.python(*command, env={"BEGAN": str(time.time())})
                times[label].append(float((done.out + done.err).split("after ")[1].split()[0]))
        print("Command to first step:", {label: f"{min(t):.2f} s" for label, t in times.items()})


def server_load(folder):
    """Counted from the server's own log, and timed by its processes' CPU."""
    with Server("postgres") as server, closing(Yard(folder / "load", server.url)) as yard:
        yard.write("tune.py", OBSERVED)
        fill(yard.url, made_up_trials(1000), name="tune")
        log = server.dir / "data/server.log"
        for logged in ("all", "none"):
            server.execute(f"ALTER SYSTEM SET log_statement = '{logged}'")
            server.execute("SELECT pg_reload_conf()")
            (yard.dir / "ledger").write_text("")
            run = yard.start("run", "tune.py", "--trials", 9999, "--workers", 4)
            wait_until(lambda: len({pid for (pid,) in yard.ledger()}) == 4)
            main = psutil.Process(int((server.dir / "data/postmaster.pid").read_text().split()[0]))
            offset, cpu, epochs = log.stat().st_size, server_cpu(main), len(yard.ledger())
            time.sleep(seconds := 20)
            cpu, epochs = server_cpu(main) - cpu, len(yard.ledger()) - epochs
            if logged == "all":
                text = log.read_bytes()[offset:]
                count = text.count(b"LOG:  statement") + text.count(b"LOG:  execute")
                print(f"4 workers, {epochs / seconds / 4:.2f} epochs a second each, on PostgreSQL")
                print(f"  {count / seconds / 4:.1f} statements a second each, with the runner's")
            else:
                print(f"  {100 * cpu / seconds / 4:.2f}% of a server core for each")
            run.terminate()
            run.finish(143)


def server_cpu(main):
    return sum(sum(process.cpu_times()[:2]) for process in (main, *main.children()))


def main():
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as name:
        for stored in (1000, 10_000):
            at_size(Path(name), stored)
        first_step(Path(name))
        server_load(Path(name))


if __name__ == "__main__":
    main()
