"""One trial on several processes, with Gloo."""

import json
import re
import runpy
import signal

import pytest
from objectives import story
from optuna.trial import TrialState
from rank_objectives import FIT, RANK_DATA
from yard import ROOT, is_gone, wait_until

import trialyard

RUN = ("run", "tune.py", "--direction", "minimize", "--seed", 1)
TWO = ("--nproc-per-trial", 2, "--gpus", "none")


def test_two_ranks_at_batch_16_follow_one_process_at_batch_32(yard):
    yard.write("tune.py", FIT)
    flags = ("--trials", 1, "--pruner", "none")
    yard(*RUN, *flags, "--study", "one")
    done = yard(*RUN, *flags, *TWO)
    for one, two in zip(yard.trials("one"), yard.trials("tune"), strict=True):
        assert two.intermediate_values == pytest.approx(one.intermediate_values, abs=1e-5)
    log = yard("logs", 0, "--study", "tune").out
    assert "[rank 0] hello from 0" in log and "[rank 1] hello from 1" in log
    assert "Warning" not in done.err
    replayed = yard("replay", "tune.py", 0, *TWO[:2], "--gpus-per-trial", 0).out
    assert re.search(r"Trial 0: (\S+) \(in the study: \1\)", replayed)


def test_two_ranks_train_and_validate_as_one_process_would(yard):
    script = ROOT / "tests/support/rank_checks.py"
    yard("run", script, *RUN[2:], *TWO, "--trials", 1, "--max-failures", 1)
    assert yard.trials()[0].value == 0


def test_kills_and_a_sigterm_change_no_curve_and_leave_no_process(yard):
    yard.write("tune.py", FIT)
    yard.env["NOISY"] = "1"
    yard(*RUN, *TWO, "--trials", 1, "--study", "calm")
    (yard.dir / "ledger-0").unlink()
    points = ["1-3", "0-7", "1-10"]
    for point in points:
        yard.hold(point)
    run, seen = yard.start(*RUN, *TWO, "--trials", 1, "--grace", 100), []
    for point in points:
        rank = yard.held(point)
        seen += run.descendants()
        if point == points[-1]:
            assert (
                wait_until(lambda: yard.json("status", "--study", "tune")["workers"])[0]["device"]
                == "2xcpu"
            )
            run.terminate()
            wait_until(lambda: "Stopping" in run.err)
        else:
            rank.kill()
        yard.release(point)
    assert "died by SIGKILL (rank 1)" in run.finish(143).err
    wait_until(lambda: all(map(is_gone, seen)))
    before = yard.ledger("ledger-0")
    yard(*RUN, *TWO)
    after = [step for (step,) in yard.ledger("ledger-0")[len(before) :]]
    assert after == list(range(before[-1][0] + 1, 16))
    assert story(yard.trials("tune")) == story(yard.trials("calm"))

    tune = runpy.run_path(str(yard.dir / "tune.py"))
    best = trialyard.load_best("tune", dir=yard.dir / "runs")
    model = best.load_into(tune["network"](noisy=True))
    loss = trialyard.evaluate(model, [tune["VAL"].tensors], loss=tune["mse"])["eval_loss"]
    assert loss == pytest.approx(best.value, abs=1e-6)


HIDDEN_STATE = (
    RANK_DATA
    + """
class Scaled(nn.Linear):
    def forward(self, x):
        if self.training:
            nn.scale = 0.9 ** int(self.calls)  # No checkpoint holds a library's global.
            with open(f"ledger-{RANK}", "a") as ledger:
                print(int(self.calls), file=ledger)
            hold(f"{RANK}-{int(self.calls)}")
            self.calls += 1
        dist.barrier()  # No rank can run this model alone.
        return super().forward(x) * getattr(nn, "scale", 1)

def objective(trial):
    model = Scaled(6, 1)
    model.register_buffer("calls", torch.zeros(()))
    train, val = DataLoader(TRAIN, 32, drop_last=True), DataLoader(VAL, 19)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return trialyard.fit(trial, model, optimizer, train=train, val=val, loss=mse, epochs=3)
"""
)


def test_a_resume_that_gives_other_outputs_starts_again_on_all_ranks(yard):
    yard.write("tune.py", HIDDEN_STATE)
    yard.hold("1-4")
    run = yard.start(*RUN, *TWO, "--trials", 1)
    yard.held("1-4").kill()
    yard.release("1-4")
    run.finish()
    assert "gives other outputs" in yard("logs", 0).out
    assert [step for (step,) in yard.ledger("ledger-1")] == [*range(5), *range(6)]
    resumed = story(yard.trials())
    yard(*RUN, *TWO, "--trials", 1, "--study", "calm")
    assert resumed == story(yard.trials("calm"))


def test_a_checkpoint_of_two_ranks_resumes_on_one_and_no_rank_outlives_its_runner(yard):
    yard.write("tune.py", FIT)
    yard.hold("1-7")
    run = yard.start(*RUN, *TWO, "--trials", 1)
    yard.held("1-7")
    ranks = run.descendants()
    run.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, ranks)))
    (yard.dir / "ledger-0").unlink()
    assert "not exact" in yard(*RUN).err
    assert yard.ledger("ledger-0")[0] == (6,)


def test_two_workers_of_two_ranks_prune_and_pause_within_an_exact_budget(yard):
    yard.write("tune.py", FIT)
    assert "Traceback" not in yard(*RUN, *TWO, "--workers", 2, "--trials", 14, "--pause").err
    trials = yard.trials()
    assert {trial.state for trial in trials} == {TrialState.COMPLETE, TrialState.PRUNED}
    assert len(trials) == 14 and any("yard:paused_at" in trial.system_attrs for trial in trials)
    updates = sum(3 * len(trial.intermediate_values) for trial in trials)
    assert [len(yard.ledger(f"ledger-{r}")) for r in "01"] == [updates] * 2


OWN = (
    RANK_DATA
    + """
import optuna

def train(trial, loop):
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Linear(6, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=trial.suggest_float("lr", 0.01, 0.1))
    sampler = DistributedSampler(TRAIN)
    loader = DataLoader(TRAIN, 16, sampler=sampler)
    def step(x, y):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        optimizer.step()
    try:
        return loop(model, optimizer, sampler, loader, step)
    finally:
        with open(f"weights-{trial.number}-{RANK}", "w") as file:
            print(trial.params, os.getpid(), model.module.weight.tolist(), file=file)

def objective(trial):
    def plain(model, optimizer, sampler, loader, step):
        for epoch in range(1, 4):
            for x, y in loader:
                step(x, y)
            trial.report(epoch + 100 * RANK, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
    def observed(model, optimizer, sampler, loader, step):
        with trialyard.observe(trial, epochs=3, checkpoint={"model": model}) as run:
            assert (run.rank, run.world_size) == (RANK, 2)
            for epoch in run.epochs():
                for x, y in run.steps(loader):
                    step(x, y)
                run.report(epoch + 100 * RANK)
    def fitted(model, optimizer, sampler, loader, step):
        val = DataLoader(VAL, 8, sampler=DistributedSampler(VAL))
        best = trialyard.fit(trial, model, optimizer, train=loader, val=val, loss=mse, epochs=3)
        assert sampler.epoch == 2 and abs(best - mse(model.module(X[129:]), Y[129:])) < 1e-6
        return RANK
    return train(trial, [plain, observed, fitted][trial.number])

def pruner():
    return optuna.pruners.ThresholdPruner(upper=1.5)
"""
)


def test_own_loops_wrappers_and_groups_work_and_the_ranks_live_on(yard):
    yard.write("tune.py", OWN)
    yard(*RUN, *TWO, "--trials", 3, "--pruner", "tune.py:pruner", "--max-failures", 1)
    plain, observed, fitted = yard.trials()
    assert plain.intermediate_values == observed.intermediate_values == {1: 1, 2: 2}
    assert (plain.state, observed.state, fitted.value) == (TrialState.PRUNED, TrialState.PRUNED, 0)
    pids = set()
    for number in range(3):
        texts = [(yard.dir / f"weights-{number}-{rank}").read_text() for rank in "01"]
        assert len({re.sub(r"} \d+", "", text) for text in texts}) == 1
        pids |= {re.search(r"} (\d+)", text)[1] for text in texts}
    assert len(pids) == 2


TWO_STAGES = (
    RANK_DATA
    + """
import json, optuna

class EveryOther:
    rank, num_replicas = RANK, SIZE
    def __iter__(self):
        return iter(range(RANK, 64, SIZE))
    def __len__(self):
        return 64 // SIZE

def stage(trial, loader):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    seen = []
    def forward(model, batch):
        seen.extend(batch[0][:, 0].tolist() if model.training else [])
        return model(batch[0]), batch[1]
    trialyard.fit(trial, model, torch.optim.SGD(model.parameters()), train=loader,
                  val=DataLoader(VAL, 8), loss=mse, epochs=1, forward=forward)
    return seen

def objective(trial):
    stage(trial, DataLoader(TensorDataset(X[:35], Y[:35]), 16, shuffle=True))
    found = {"split": torch.randperm(100).tolist()}
    found["seen"] = stage(None, DataLoader(TRAIN, 16, sampler=EveryOther()))
    saved = {"model": (model := nn.Linear(1, 300_000))}
    with trialyard.observe(None, epochs=2, checkpoint=saved, direction="minimize") as run:
        for epoch in run.epochs():
            model.bias.data.fill_(epoch)
            run.report(-epoch)
    found["best"] = torch.load(run.checkpoint)["model"]["bias"][0].item()
    with open(f"found-{RANK}", "w") as file:
        json.dump(found, file)
    trial.study.stop()
    return 0

optuna.create_study().optimize(objective, n_trials=2)
dist.init_process_group("gloo")
print("afterwards", dist.get_world_size())
"""
)


def test_ranks_agree_after_a_stage_and_the_code_after_optimize_is_alone(yard):
    yard.write("tune.py", TWO_STAGES)
    assert "afterwards 1" in yard(*RUN, *TWO, "--max-failures", 1).out
    assert [trial.state for trial in yard.trials()] == [TrialState.COMPLETE]
    first, second = (json.loads((yard.dir / f"found-{rank}").read_text()) for rank in "01")
    assert first["split"] == second["split"]
    assert len({*first["seen"], *second["seen"]}) == 64
    assert first["best"] == second["best"] == 2


FAULTY = (
    RANK_DATA
    + """
import optuna
dist.init_process_group("gloo")

def objective(trial):
    if (trial.number, RANK) == (0, 1):
        raise ValueError("only here")
    if (trial.number, RANK) == (1, 1):
        raise optuna.TrialPruned("my loss is NaN")
    if (trial.number, RANK) == (2, 0):
        raise MemoryError("too big")
    if (trial.number, RANK) == (3, 1):
        raise RuntimeError("Can't read shard 7: Connection reset by peer")
    dist.all_reduce(total := torch.ones(1))
    return total
"""
)


def test_one_rank_ends_all_though_they_sit_in_a_collective_and_the_next_trial_is_clean(yard):
    yard.write("tune.py", FAULTY)
    done = yard(*RUN, *TWO, "--trials", 2)
    trials = yard.trials()
    assert [t.user_attrs["yard:outcome"] for t in trials] == [
        "error",
        "pruned",
        "oom",
        "error",
        "finished",
    ]
    assert trials[0].user_attrs["yard:error"] == "Rank 1: ValueError: only here"
    assert (trials[1].user_attrs["yard:reason"], trials[4].value) == ("Rank 1: my loss is NaN", 2)
    assert "Rank 1: RuntimeError: Can't read shard 7" in trials[3].user_attrs["yard:error"]
    assert 'raise ValueError("only here")' in done.err
    assert '[rank 1]     raise ValueError("only here")' in yard("logs", 0).out


def test_accelerate_works_in_each_trial_and_a_refusal_on_all_ranks_ends_the_run(yard):
    objective = """
import accelerate

def objective(trial):
    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare(nn.Linear(6, 1))
    accelerator.backward(model(X).sum())
    if trial.number == 2:
        time.sleep(0.3 * (RANK == 0))  # So that rank 1 is the first to refuse.
        other = torch.optim.SGD([torch.ones(1)])
        trialyard.fit(trial, model, other, train=[(X, Y)], val=[(X, Y)], loss=mse, epochs=1)
    return 0
"""
    yard.write("tune.py", RANK_DATA + objective)
    assert "none of the model's parameters" in yard(*RUN, *TWO, "--trials", 5, code=2).err
    assert [trial.state.name for trial in yard.trials()] == ["COMPLETE", "COMPLETE", "FAIL"]


def test_a_script_that_fails_to_load_on_one_rank_is_refused(yard):
    yard.write("tune.py", "import os\nassert os.environ['RANK'] == '0', 'not me'\nobjective = abs")
    assert "not me" in yard(*RUN, *TWO, code=2).err


def test_under_torchrun_it_is_refused(yard):
    yard.write("tune.py", "objective = abs")
    variables = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}
    assert "--nproc-per-trial" in yard(*RUN, env=variables, code=2).err


def test_a_sweep_file_is_told_to_start_its_own_ranks(yard):
    yard.write("sweep.yaml", "command: echo {lr}\nmonitor: loss\nparameters: {lr: [1, 2]}\n")
    refused = yard("run", "sweep.yaml", "--direction", "minimize", *TWO, code=2)
    assert "--gpus-per-trial 2" in refused.err


def test_each_rank_keeps_its_statistics_and_the_study_its_number_of_ranks(yard):
    script = """
        import os, torch, trialyard, torch.distributed as dist
        def objective(trial):
            dist.init_process_group()
            rank, model = dist.get_rank(), torch.nn.BatchNorm1d(1)
            saving = {"checkpoint": {"model": model}, "checkpoint_every": 1}
            with trialyard.observe(trial, epochs=3, **saving) as run:
                for epoch in run.epochs():
                    if (trial.number, epoch, rank) == (1, 3, 1) and not os.path.exists("killed"):
                        open("killed", "w").close()
                        os.kill(os.getpid(), 9)
                    model(torch.arange(2.0)[:, None] + 5 * rank)
                    dist.all_reduce(total := model.running_mean.clone())
                    run.report(total)
            return total.item()
    """
    yard.write("train.py", script)
    words = ("run", "train.py", "--direction=minimize", "--pruner=none", "--workers=1", "--trials")
    yard(*words, 2, "--nproc-per-trial=2")
    assert (yard.dir / "killed").exists() and len({t.value for t in yard.trials()}) == 1
    assert "--nproc-per-trial, which was 2" in yard(*words, 3, code=2).err
