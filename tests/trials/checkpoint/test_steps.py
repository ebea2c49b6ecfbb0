"""Training by steps, and resuming within an epoch."""

from contextlib import suppress
from datetime import timedelta
from itertools import count, cycle, islice

import optuna
import pytest
import step_jobs
import torch
from step_jobs import BY_STEPS, by_fit, by_own_loop, shuffled
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics.classification import MulticlassAccuracy
from training import Recorder, StopAt, attempt, batches, network, quick_fit, rows

import trialyard
from trialyard.observers import CSVBatchLogger, GroupMeter, SampleCount
from trialyard.trials.context import Interrupted
from trialyard.trials.seeding import seed_trial


class CountsEpochs:
    """Its state says nothing about its place within a pass."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        for x, y in batches(28, 4):
            yield x * self.epoch, y

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


def with_own_generator(trial, on_update):
    generator = torch.Generator().manual_seed(3)
    loader = shuffled(generator=generator)
    return by_own_loop(trial, on_update, loader, wrap=iter, more={"generator": generator})


def with_stateful_loader(trial, on_update):
    loader = shuffled(StatefulDataLoader)
    return by_own_loop(trial, on_update, loader, more={"loader": loader})


def with_groups(trial, on_update):
    train = [(x, y, y) for x, y in batches(28, 4)]
    logger = CSVBatchLogger(GroupMeter(2), every_n_steps=3)
    counter = SampleCount()
    options = {"groups": 2, "val": train, "observers": [logger, counter]}
    loss = torch.nn.CrossEntropyLoss(reduction="none")
    return by_fit(trial, on_update, train, loss=loss, **options), counter.value()


class Memory(list):
    """It can be iterated, like a loader, but the loop fills it."""

    def state_dict(self):
        return {"items": list(self)}

    def load_state_dict(self, state):
        self[:] = state["items"]


def fetching_by_itself(trial, on_update):
    """With two optimizers that take turns."""
    loader, memory = StatefulDataLoader(range(100), batch_size=None), Memory()
    optimizers = [torch.optim.SGD([torch.ones(1)]) for _ in "ab"]
    saved = {"loader": loader, "memory": memory, "a": optimizers[0], "b": optimizers[1]}
    stream = (batch for _ in count() for batch in loader)
    with trialyard.observe(trial, epochs=2, checkpoint=saved, resume_steps=True) as run:
        for _ in run.epochs():
            for step in run.steps(range(12)):
                memory.append(next(stream))
                optimizers[step % 2].step()
                on_update(memory[-1])
            run.report(sum(memory))
    return memory


JOBS = {name: job for name, job in step_jobs.JOBS.items() if name != "loader workers"} | {
    "stateful loader": lambda t, u: by_fit(t, u, shuffled(StatefulDataLoader)),
    "stateful loader, by steps": lambda t, u: by_fit(
        t, u, shuffled(StatefulDataLoader), **BY_STEPS
    ),
    "stateful loader, own loop": with_stateful_loader,
    "loader that counts epochs": lambda t, u: by_fit(t, u, CountsEpochs()),
    "loader that counts epochs, by steps": lambda t, u: by_fit(t, u, CountsEpochs(), **BY_STEPS),
    "loop that fetches by itself": fetching_by_itself,
    "rare saves": lambda t, u: by_fit(t, u, shuffled(), checkpoint_every="1h"),
    "two loaders": lambda t, u: by_own_loop(t, u, shuffled(), shuffled()),
    "generator in checkpoint=": with_own_generator,
    "groups": with_groups,
    "metric object": lambda t, u: by_fit(t, u, shuffled(), metrics={"acc": MulticlassAccuracy(2)}),
}


def story(job, root, leave_every=None):
    """Told to leave at every so many checks, until the job is done."""
    updates = []
    for attempts in count(1):
        assert attempts < 100
        study = optuna.create_study(pruner=optuna.pruners.NopPruner())
        with (
            attempt(root, stop_at_check=leave_every and leave_every(attempts)) as host,
            suppress(Interrupted),
        ):
            seed_trial(1)
            result = job(study.ask(), updates.append)
            break
    records = [
        [
            {name: cell for name, cell in row.items() if "throughput" not in name}
            for row in rows(path)
        ]
        for path in sorted(host.folder.glob("*.csv"))
    ]
    return (result, updates, study.trials[0].intermediate_values, records), attempts


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_a_run_that_leaves_again_and_again_trains_each_update_once(name, tmp_path):
    expected, _ = story(JOBS[name], tmp_path / "undisturbed")
    assert expected[1] == list(range(len(expected[1])))
    first = 2 + len(name) % 2
    found, attempts = story(JOBS[name], tmp_path / "left", lambda n: first + n)
    assert found == expected
    assert attempts > 3


def test_max_steps_counts_updates_and_the_last_epoch_is_short():
    heard, updates = Recorder(), []
    by_fit(None, updates.append, shuffled(), observers=[heard], **BY_STEPS)
    assert updates == list(range(11))
    shown = [(p.epoch, p.epochs, p.update, p.max_steps) for p in heard.of("epoch")]
    assert shown == [(1, 3, 4, 11), (2, 3, 8, 11), (3, 3, 11, 11)]


def test_the_screen_shows_the_steps_of_the_whole_run(tmp_path):
    with attempt(tmp_path) as host:
        by_fit(None, print, shuffled(), **BY_STEPS)
    assert (host.published[-1].step, host.published[-1].steps) == (11, 11)


def test_by_steps_any_scheduler_steps_with_each_update_and_more_steps_go_on():
    def rate_after(max_steps):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        options = {"epochs": None, "max_steps": max_steps, "scheduler": scheduler, "dir": "run"}
        quick_fit(None, model, optimizer, **options)
        return optimizer.param_groups[0]["lr"]

    assert (rate_after(4), rate_after(9)) == (0.5**4, 0.5**9)


@pytest.mark.parametrize("every", ["0.000001s", timedelta(microseconds=1)])
def test_a_duration_saves_within_an_epoch_unasked(every):
    def crash(update):
        if update == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        by_fit(None, crash, shuffled(), dir="run", checkpoint_every=every)
    updates = []
    by_fit(None, updates.append, shuffled(), dir="run", checkpoint_every=every)
    assert updates[0] == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_steps": 5}, "Drop epochs="),
        ({"epochs": None}, "needs epochs= or max_steps="),
        ({"eval_every_steps": 5}, "goes with max_steps"),
        ({"epochs": None, "max_steps": 5, "steps_per_epoch": 2}, "Drop steps_per_epoch="),
        ({"epochs": None, "max_steps": 5, "train": iter(())}, "say when to validate"),
        ({"checkpoint_every": "10"}, "has no unit"),
        ({"checkpoint_every": "soon"}, "not a duration"),
        ({"checkpoint": "frozen"}, "'trainable'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quick_fit(**options)


def test_a_loaders_state_that_cannot_be_saved_is_an_error_before_anything_is_lost():
    loader, heard = CountsEpochs(), Recorder()
    loader.state_dict = lambda: {"position": CountsEpochs()}
    with pytest.raises(TypeError, match=r"CountsEpochs at .*'loader'.*add_safe_globals"):
        quick_fit(train=loader, observers=[heard])
    assert len(heard.of("epoch")) == 0


def forever(loader):
    while True:
        yield from loader


@pytest.mark.parametrize("way", ["islice", "next", "stateful"])
def test_an_iterator_from_before_the_loop_goes_on_where_it_was(way):
    def train(observers):
        loader = StatefulDataLoader(range(100))
        stream = forever(loader) if way == "stateful" else cycle(range(100))
        saved, seen = {"loader": loader} if way == "stateful" else {}, []
        options = {"direction": "minimize", "dir": "run", "observers": observers}
        with trialyard.observe(None, epochs=3, checkpoint=saved, **options) as run:
            for _ in run.epochs():
                if way == "next":
                    seen += [stream.__next__() for _ in run.steps(range(4))]
                else:
                    seen += run.steps(islice(stream, 4))
        return seen, type(stream).__name__

    with pytest.raises(KeyboardInterrupt):
        train([StopAt(3)])
    assert train([StopAt(1)]) == ([*range(12)], "generator" if way == "stateful" else "cycle")


def own_loop(body, **options):
    options |= {"checkpoint": {"memory": (memory := Memory())}, "direction": "minimize"}
    with trialyard.observe(None, epochs=2, resume_steps=True, **options) as run:
        body(run, memory)
    return memory


def remember(run, memory):
    for _ in run.epochs():
        items = iter(range(5))
        for step in run.steps(range(5)):
            if step == 3 and not run.dir.joinpath("was-here").exists():
                run.dir.joinpath("was-here").touch()
                raise KeyboardInterrupt
            memory.append(next(items))


def test_an_iterator_that_is_made_within_a_resumed_epoch_goes_on_too():
    with pytest.raises(KeyboardInterrupt):
        own_loop(remember, dir="run", checkpoint_every="0.000001s")
    assert own_loop(remember, dir="run") == [0, 1, 2, 3, 4] * 2


def test_a_break_at_the_top_of_a_resumed_epoch_keeps_the_checkpoints_state():
    with pytest.raises(KeyboardInterrupt):
        own_loop(remember, dir="run", checkpoint_every="0.000001s")
    assert own_loop(lambda run, _: next(run.epochs()), dir="run") == [0, 1, 2]


def test_steps_that_outlive_their_epoch_cannot_be_resumed_and_are_refused():
    def body(run, memory):
        steps = None
        for _ in run.epochs():
            steps = steps or run.steps(range(10))
            memory.extend(islice(steps, 5))

    with pytest.raises(RuntimeError, match="in each epoch"):
        own_loop(body)


def test_data_that_ends_before_max_steps_is_an_error():
    with pytest.raises(ValueError, match="no more batches"):
        quick_fit(train=iter(batches(28, 4)), epochs=None, max_steps=10, eval_every_steps=5)
