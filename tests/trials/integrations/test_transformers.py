"""``fit_transformers`` in this process, with the ``Trainer``'s own ``train`` as the reference."""

import gc
import signal
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

import optuna
import peft
import pytest
import torch
import transformers
from sklearn.datasets import load_digits
from torch.utils.data import IterableDataset
from training import Ledger, Recorder, attempt, rows

import trialyard
from trialyard.trials.checkpoint.best_weights import load_into
from trialyard.trials.context import Interrupted

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(autouse=True)
def _quick_collections():
    """The Trainer collects garbage as it starts, which takes long with all that is imported."""
    gc.freeze()
    yield
    gc.unfreeze()


class Killed(BaseException):
    """Like SIGKILL, it gives the run no chance to save."""


@cache
def digits():
    """Sixteen pixels of each image, as tokens."""
    images, labels = load_digits(return_X_y=True)
    tokens = torch.tensor(images[:70, 18:50:2]).long()
    return [{"input_ids": x, "labels": int(y)} for x, y in zip(tokens, labels, strict=False)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(digits()[:50])


def masking(samples):
    """It draws random numbers, as the collator for masked language models does."""
    batch = transformers.default_data_collator(samples)
    batch["input_ids"] *= torch.rand(batch["input_ids"].shape) > 0.2
    return batch


class Steps(transformers.TrainerCallback):
    def __init__(self, trained, killed_at=None):
        self.trained, self.killed_at = trained, killed_at

    def on_step_begin(self, args, state, control, **others):
        if self.killed_at == len(self.trained):
            raise Killed
        self.trained.append(state.global_step)


def make_model(width=8):
    config = transformers.BertConfig(
        vocab_size=17,
        hidden_size=width,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        max_position_embeddings=16,
        num_labels=10,
    )
    torch.manual_seed(0)
    return transformers.BertForSequenceClassification(config)


def make_arguments(**settings):
    defaults = {
        "num_train_epochs": 3,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "per_device_train_batch_size": 11,  # Five batches.
        "per_device_eval_batch_size": 20,
        "learning_rate": 0.02,
        "use_cpu": True,
    }
    return transformers.TrainingArguments(**defaults | settings)


class Annealing(transformers.Trainer):
    def __init__(self, **parts):
        super().__init__(**parts)
        self.seen = 0
        self.add_callback(Initialising)

    def compute_loss(self, model, *arguments, **options):
        self.seen += model.training
        loss = super().compute_loss(model, *arguments, **options)
        return loss / self.seen if model.training else loss


class OfALibrary(transformers.Trainer):
    """It has a layer beside the model, and registers a hook as it trains, as those of TRL do."""

    __module__ = peft.__name__

    def __init__(self, **parts):
        super().__init__(**parts)
        self.norm = torch.nn.BatchNorm1d(1, affine=False)

    def compute_loss(self, model, *arguments, **options):
        loss = super().compute_loss(model, *arguments, **options)
        if not model.training:
            return loss
        model.enable_input_require_grads()
        self.norm(loss.detach().expand(2, 1))
        return loss / self.norm.running_mean[0]


class Initialising(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, optimizer, **others):
        torch.nn.init.ones_(model.classifier.weight)
        self.group = optimizer.param_groups[0]
        self.decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def on_epoch_begin(self, args, state, control, model, lr_scheduler, **others):
        model.classifier.weight.data.mul_(0.9)
        lr_scheduler.base_lrs = [rate / 2 for rate in lr_scheduler.base_lrs]

    def on_step_end(self, args, state, control, **others):
        self.decay.step()
        self.group["eps"] *= 3
        args.max_grad_norm *= 0.7


def make_trainer(*callbacks, curve=None, parts=None, kind=transformers.Trainer, **settings):
    def scripted(predictions):
        return {"scripted": curve[round(trainer.state.epoch) - 1]}

    defaults = {
        "model": make_model(),
        "args": make_arguments(**settings),
        "train_dataset": digits()[:50],
        "eval_dataset": digits()[50:],
        "data_collator": masking,
        "compute_metrics": curve and scripted,
        "callbacks": list(callbacks),
    }
    trainer = kind(**defaults | (parts or {}))
    return trainer


def fit(trial, trainer, **options):
    return trialyard.fit_transformers(trial, trainer, tensorboard=False, **options)


def same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def test_an_optimizers_float32_state_stays_so_beside_bfloat16_weights(tmp_path):
    def trained(folder, killed_at=None):
        parts = {"model": make_model().bfloat16()}
        trainer = make_trainer(Steps(Ledger(), killed_at), parts=parts, optim="adafactor")
        with suppress(Killed):
            fit(None, trainer, dir=tmp_path / folder)
        return trainer.model

    trained("cut", killed_at=7)
    assert same_weights(trained("cut"), trained("whole"))


def measured(folder):
    kept = ("epoch", "loss", "eval_loss", "lr/group_0")
    return [{name: row.get(name) for name in kept} for row in rows(folder / "epochs.csv")]


def tune(objective, trials=1, **options):
    study = optuna.create_study(**options)
    study.optimize(objective, n_trials=trials)
    return study.trials


SETTINGS = {
    "by epochs": {
        "eval_on_start": True,
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
        "metric_for_best_model": "loss",
    },
    "subclass": {"kind": Annealing, "logging_strategy": "epoch"},
    "library's subclass": {"kind": OfALibrary},
    "by steps": {"eval_strategy": "steps", "eval_steps": 4, "max_steps": 14},
    "accumulated": {"eval_strategy": "steps", "eval_steps": 2, "gradient_accumulation_steps": 2},
    "no length": {
        "eval_strategy": "steps",
        "eval_steps": 4,
        "max_steps": 12,
        "parts": {"train_dataset": Stream()},
    },
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_run_equals_the_trainers_own_however_often_it_is_interrupted(name, tmp_path):
    expected = make_trainer(Steps(steps := []), **SETTINGS[name])
    expected.train()
    history = expected.state.log_history
    curve = [entry["eval_loss"] for entry in history if "eval_loss" in entry and entry["step"]]

    def run(root, *, leaves=False, steps_until_kill=None):
        trained = Ledger()
        for number in range(40):
            killed_at = steps_until_kill and len(trained) + steps_until_kill
            trainer = make_trainer(Steps(trained, killed_at), **SETTINGS[name])
            with attempt(root) as host, suppress(Interrupted, Killed):
                if leaves:  # After each step.
                    host.should_interrupt = lambda before=len(trained): len(trained) > before  # noqa: B008
                assert fit(None, trainer) == min(curve)
                assert [value for _, value in host.runs[0].curve] == curve
                assert same_weights(trainer.model, expected.model)
                losses = [[e.get("loss") for e in t.state.log_history] for t in (trainer, expected)]
                assert losses[0] == losses[1]
                return number + 1, trained, measured(host.folder)
        pytest.fail("It never came to an end.")

    _, trained, records = run(tmp_path / "undisturbed")
    assert trained == steps
    attempts, trained, resumed = run(tmp_path / "told to leave", leaves=True)
    assert attempts >= 8 and trained == steps and resumed == records
    attempts, trained, resumed = run(tmp_path / "killed", steps_until_kill=7)
    assert attempts > 1 and resumed == records and len(trained) - len(steps) <= (attempts - 1) * 3


@pytest.mark.parametrize(
    ("settings", "stretches", "max_steps"),
    [
        ({}, [5, 5, 5], None),
        ({"num_train_epochs": 1.4}, [5, 2], None),
        (SETTINGS["by steps"], [4, 4, 4, 2], 14),
        ({"eval_strategy": "steps", "eval_steps": 0.25, "eval_delay": 5}, [8, 4, 3], 15),
    ],
)
def test_progress_knows_the_steps_and_the_eta_from_the_first_stretch(
    settings, stretches, max_steps
):
    recorder = Recorder(every_n_steps=1)
    fit(None, make_trainer(**settings), observers=[recorder])
    steps = recorder.of("step")
    assert [(p.epoch, p.step, p.steps, p.epochs) for p in steps] == [
        (number, step + 1, length, len(stretches))
        for number, length in enumerate(stretches, 1)
        for step in range(length)
    ]
    assert steps[1].eta_seconds > 0 and steps[0].batch_size == 11
    assert (steps[-1].update, steps[-1].max_steps) == (max_steps, max_steps)


def test_the_records_have_the_trainers_loss_and_every_evaluation_set():
    parts = {"eval_dataset": {"a": digits()[50:60], "b": digits()[60:]}}
    settings = {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 2}
    trainer = make_trainer(parts=parts, logging_strategy="epoch", **settings)
    fit(None, trainer, monitor="eval_b_loss", dir="run")
    for name in ("loss", "grad_norm", "eval_a_loss", "eval_b_loss"):
        logged = [entry[name] for entry in trainer.state.log_history if name in entry]
        assert [float(row[name]) for row in rows(Path("run/epochs.csv"))] == pytest.approx(logged)


def test_the_weights_are_those_after_the_last_step_if_they_have_earned_the_value(tmp_path):
    with attempt(tmp_path) as host:
        fit(None, trainer := make_trainer(eval_strategy="steps", eval_steps=4))
        losses = [trainer.predict(digits()[:size]).metrics["test_loss"] for size in (9, 20)]
        host.note_value(None, losses[:1])
    assert len(list(host.info.attempt_folder.glob("*+*.weights"))) == 1
    load_into(restored := make_model(), torch.load(host.info.attempt_folder / "best.pt"))
    assert same_weights(restored, trainer.model)


def test_a_librarys_callback_gets_its_numbers_back_and_may_hold_a_session(tmp_path, caplog):
    class Tracker(transformers.TrainerCallback):
        __module__ = "sklearn"

        def __init__(self):
            self.steps, self.session = 0, None

        def on_step_end(self, args, state, control, **others):
            self.steps, self.session = self.steps + 1, (each for each in ())

    for check in (7, None):
        with attempt(tmp_path, stop_at_check=check), suppress(Interrupted):
            fit(None, make_trainer(tracker := Tracker()))
    assert tracker.steps == 15 and "not resumable" not in caplog.text


def test_patience_ends_the_training():
    trainer = make_trainer(curve=[3, 1, 2, 2, 0], num_train_epochs=5)
    options = {"monitor": "eval_scripted", "patience": 2, "smoothing": 0}
    (trial,) = tune(lambda trial: fit(trial, trainer, **options))
    assert trial.intermediate_values == {1: 3, 2: 1, 3: 2, 4: 2} and trainer.state.global_step == 20
    assert (trial.value, trial.user_attrs["yard:outcome"]) == (1, "plateau")


def test_its_own_early_stopping_and_best_model_survive_a_resume(tmp_path):
    trained = []

    def run(**options):
        trainer = make_trainer(
            transformers.EarlyStoppingCallback(2),
            Steps(trained),
            curve=[3, 1, 2, 2, 0, 0],
            num_train_epochs=6,
            save_strategy="epoch",
            save_total_limit=1,
            load_best_model_at_end=True,
            metric_for_best_model="scripted",
            greater_is_better=False,
        )
        with attempt(tmp_path, **options) as host:
            recorder = Recorder()
            best = fit(
                None, trainer, monitor="eval_scripted", direction="minimize", observers=[recorder]
            )
        assert (best, recorder.of("end")[0].outcome, len(trained)) == (1, "plateau", 20)
        load_into(model := make_model(), torch.load(host.attempt_folder / "best.pt"))
        assert same_weights(trainer.model, model)

    with pytest.raises(Interrupted):
        run(stop_at_check=18)
    run()
    run()  # The checkpoint says that it has ended.


def test_a_pruned_trial_stops_at_once_and_its_trainer_ends_in_order():
    trainer = make_trainer(eval_strategy="steps", eval_steps=2)
    pruner = optuna.pruners.ThresholdPruner(upper=0, n_warmup_steps=2)
    (trial,) = tune(lambda trial: fit(trial, trainer), pruner=pruner)
    assert trial.state.name == "PRUNED" and list(trial.intermediate_values) == [1, 2]
    assert trainer.state.global_step == 4 and not trainer.is_in_train


def test_trials_never_share_a_folder_even_with_one_trainer():
    arguments = make_arguments(output_dir="out", save_strategy="epoch", num_train_epochs=1)
    trainer = make_trainer(
        parts={"model": None, "model_init": lambda: make_model(), "args": arguments}
    )
    trials = tune(lambda trial: fit(trial, trainer), 2)
    assert set(Path("out").rglob("checkpoint-*")) == {
        Path("out", trial.user_attrs["yard:dir"], "checkpoint-5") for trial in trials
    }
    assert arguments.output_dir == "out" and trials[0].value == trials[1].value


def test_a_higher_limit_goes_on_and_another_model_starts_again(caplog):
    fit(None, make_trainer(num_train_epochs=2), dir="run")
    fit(None, make_trainer(Steps(longer := [])), dir="run")
    assert longer == list(range(10, 15))
    fit(None, make_trainer(Steps(wider := []), parts={"model": make_model(9)}), dir="run")
    assert len(wider) == 15 and "no longer fits" in caplog.text


def test_the_frozen_base_of_a_model_with_adapters_is_not_saved():
    def run(epochs, dir):
        model = make_model()
        model.peft_config = {"default": "It marks a model with adapters."}
        model.bert.requires_grad_(False)
        settings = {"num_train_epochs": epochs, "lr_scheduler_type": "constant"}
        fit(None, make_trainer(parts={"model": model}, **settings), dir=dir)
        return model

    run(1, "resumed")
    assert same_weights(run(2, "resumed"), run(2, "whole"))
    saved = torch.load("whole/attempt-1/best.pt")["model"]
    assert list(saved) == ["classifier.weight", "classifier.bias"]


def test_the_trainers_sigterm_handler_and_progress_bar_give_way(capsys):
    seen, before = [], signal.getsignal(signal.SIGTERM)

    class Look(transformers.TrainerCallback):
        def on_train_begin(self, *arguments, **others):
            seen.append(signal.getsignal(signal.SIGTERM))

    fit(None, make_trainer(Look(), enable_jit_checkpoint=True, num_train_epochs=1))
    assert seen == [before] and "eval_runtime" not in capsys.readouterr().out
    fit(None, make_trainer(num_train_epochs=1), progress=False)
    assert "eval_runtime" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "monitor", "message", "steps"),
    [
        ({}, "val_loss", r"not logged.*'eval_loss'.*compute_metrics", 5),
        ({"eval_strategy": "no"}, "eval_loss", r"never validates.*eval_strategy.*\['loss'\]", 1),
        ({"eval_delay": 9}, "eval_loss", r"never validates", 15),
        ({"auto_find_batch_size": True}, "eval_loss", r"per_device_train_batch_size", 0),
    ],
)
def test_a_mistake_is_named(settings, monitor, message, steps):
    trainer = make_trainer(**settings)
    with pytest.raises(ValueError, match=message):
        fit(None, trainer, monitor=monitor)
    assert trainer.state.global_step == steps


def test_a_trained_model_is_not_trained_again_as_a_new_trial():
    fit(None, trainer := make_trainer(num_train_epochs=1))
    with pytest.raises(ValueError, match="new Trainer"):
        fit(None, trainer)
    with pytest.raises(TypeError, match=r"must be a transformers\.Trainer"):
        fit(None, make_model())


def test_a_version_that_cannot_resume_trains_and_says_so_at_once(monkeypatch, caplog):
    expected = fit(None, make_trainer())
    monkeypatch.delattr(transformers.Trainer, "get_resumed_dataloader")
    assert fit(None, make_trainer(), dir="run") == expected
    assert caplog.text.count("lacks get_resumed_dataloader") == 1
    assert [path.name for path in Path("run").rglob("*.pt")] == ["best.pt"]


def test_the_model_is_freed_without_a_collection():
    weights = weakref.ref((trainer := make_trainer()).model.classifier.weight)
    gc.disable()
    try:
        fit(None, trainer)
        del trainer
        assert weights() is None
    finally:
        gc.enable()
