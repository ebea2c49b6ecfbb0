"""With a moving average beside the model, ``load_into`` takes the one that earned the value."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel
from training import batches, network, quick_fit

import trialyard
from trialyard.trials.checkpoint.best_weights import load_into


def loss_of(model):
    return trialyard.evaluate(model, batches(20), loss=cross_entropy)["eval_loss"]


def loaded(name=None):
    load_into(model := network(), torch.load("run/attempt-1/best.pt"), name)
    return model


class Shadow:
    """As Diffusers' EMAModel."""

    def __init__(self, model):
        self.shadow_params = [each.detach().clone() for each in model.parameters()]

    def swap(self, model):
        for i, each in enumerate(model.parameters()):
            each.data, self.shadow_params[i] = self.shadow_params[i], each.data

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def own_loop(model, ema, validate):
    saved = {"model": model, "ema": ema}
    with trialyard.observe(
        None, epochs=1, direction="minimize", checkpoint=saved, dir="run"
    ) as run:
        for _ in run.epochs():
            torch.nn.init.normal_(model[3].bias)
            run.report(validate())
    return run.best


@pytest.mark.parametrize("make", [copy.deepcopy, AveragedModel])
@pytest.mark.parametrize("reported", [0, 1])
def test_both_are_evaluated_and_one_is_reported(make, reported):
    ema = make(model := network())
    best = own_loop(model, ema, lambda: [loss_of(model), loss_of(ema)][reported])
    assert loss_of(loaded()) == best != loss_of(loaded(["ema", "model"][reported]))


@pytest.mark.parametrize("uses_ema", [None, False, True])
def test_fit_knows_which_one_it_validates(uses_ema):
    ema = copy.deepcopy(model := network()).eval()

    def forward(model, batch):
        return (ema if uses_ema and not model.training else model)(batch[0]), batch[1]

    options = {"checkpoint": {"ema": ema}, "forward": None if uses_ema is None else forward}
    assert quick_fit(model=model, dir="run", **options) == loss_of(loaded())


def test_where_it_is_not_known_the_name_is_asked_for():
    ema = Shadow(model := network())

    def validate():
        ema.swap(model)
        value = loss_of(model)
        ema.swap(model)
        return value

    assert own_loop(model, ema, validate) == loss_of(loaded("ema"))
    with pytest.raises(ValueError, match="name='ema'"):
        loaded()
    with pytest.raises(ValueError, match="none is called 'average'"):
        loaded("average")


class Holder(torch.nn.Module):
    """As ema_pytorch's EMA."""

    def __init__(self, model):
        super().__init__()
        self.online_model, self.ema_model = model, copy.deepcopy(model)
        self.register_buffer("step", torch.tensor(0))


def test_an_average_is_found_inside_a_module_of_any_kind():
    ema = Holder(model := network())
    assert own_loop(model, ema, lambda: loss_of(ema.ema_model)) == loss_of(loaded())
    assert loss_of(loaded("model")) == loss_of(model)


def test_an_average_that_is_kept_by_name_is_not_passed_over():
    model, other = network(), network()
    weights = {"model": model.state_dict(), "ema": {"decay": 0.9, "shadow": other.state_dict()}}
    with pytest.raises(ValueError, match="name='ema'"):
        load_into(network(), weights)
    load_into(fresh := network(), weights, "ema")
    assert loss_of(fresh) == loss_of(other)


def test_a_programs_bare_state_dict_is_loaded():
    torch.nn.init.normal_((trained := network())[3].bias)
    load_into(model := network(), trained.state_dict())
    assert model[3].bias.equal(trained[3].bias)


PHASES = """
import torch, trialyard
def train(trial, losses):
    model = torch.nn.Linear(1, 1)
    given = {{"checkpoint": {{"model": model}}, "direction": "minimize"}}
    with trialyard.observe(trial, epochs=len(losses), **given) as run:
        for epoch in run.epochs():
            torch.nn.init.constant_(model.bias, losses[epoch - 1])
            run.log(score=-losses[epoch - 1])
            run.report(losses[epoch - 1])
    return run.best
def own(trial, then):
    model, lowest = torch.nn.Linear(1, 1), 9
    with trialyard.observe(trial, epochs=3, checkpoint={{"model": model}}) as run:
        for epoch in run.epochs():
            torch.nn.init.constant_(model.bias, loss := [2, 1, 3][epoch - 1])
            run.report(loss)
            score = loss / 7
            if loss < lowest:
                lowest, at_best = loss, score
    model(torch.zeros(1))
    return 100 * score if then == "last" else at_best * 13
class Tuner:
    def train(self, trial):
        with trialyard.observe(trial, epochs=3, checkpoint={{"model": self.model}}) as run:
            for epoch in run.epochs():
                torch.nn.init.constant_(self.model.bias, loss := [2, 1, 3][epoch - 1])
                run.report(loss)
        return run.best
def scored(trial):
    (tuner := Tuner()).model = torch.nn.Linear(1, 1)
    trial.set_user_attr("loss", loss := tuner.train(trial))
    loss = tuner.model(torch.zeros(1)).item()
    return loss / 11
def objective(trial):
    return [{results}][trial.number]()
"""
EARNED = {
    "train(trial, [1, 0.5, 2]) and 2": 2,
    "train(trial, [1, 0.5, 2]) and -2": 2,
    "round(min(train(trial, [0.123456]), train(trial, [3])), 3)": 0.123456,
    "train(trial, [3, 2]) and train(trial, [1, 4])": 1,
    "1 - train(trial, [2, 1, 1.004])": 1,
    "own(trial, 'last')": 3,
    "own(trial, 'best')": 1,
    "scored(trial)": 3,
    "trialyard.cross_validate(trial, lambda k: train(None, [k + 1, 3]))": 1,
    "trialyard.cross_validate(trial, lambda _: min(train(None, [5]), train(None, [6])))": 5,
}


def test_the_weights_and_the_exported_figures_are_those_that_earned_the_value(yard):
    yard.write("tune.py", PHASES.format(results=", ".join(f"lambda: {each}" for each in EARNED)))
    flags = ("--direction=minimize", "--pruner=none", "--keep-best=all")
    yard("run", "tune.py", "--trials", len(EARNED), *flags)
    results = [trialyard.load_best(dir=yard.dir / "runs", trial=n) for n in range(len(EARNED))]
    biases = [result.weights["model"]["bias"].item() for result in results]
    assert biases == pytest.approx(list(EARNED.values()))
    row = trialyard.load_results(dir=yard.dir / "runs").trials.iloc[3]
    assert (row.best_value, row.best_epoch, row.metrics_score) == (1, 1, -1)
