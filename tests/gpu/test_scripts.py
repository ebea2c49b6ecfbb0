"""Scripts that use the device in their set-up, as most do."""

import json

import pytest

SCRIPT = """
import copy, json, os, optuna, torch, trialyard
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
assert DEVICE == os.environ["DEVICE"]
torch.manual_seed(0)
X, start = torch.randn(64, 6), nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.1), nn.Linear(8, 1))
{set_up}

def objective(trial):
    torch.manual_seed(1)
    x, model = X.to(DEVICE), copy.deepcopy(start).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), trial.suggest_categorical("lr", RATES))
    for _ in range(5):
        optimizer.zero_grad()
        (loss := (model(x) - x[:, :1]).square().mean()).backward()
        optimizer.step()
    trial.set_user_attr("process", os.getpid())
    {keep}
    return loss.item()

RATES = [0.001, 0.01, 0.03, 0.1]
study = optuna.create_study(sampler=optuna.samplers.GridSampler(dict(lr=RATES), seed=0))
{optimize}
values = sorted((t.params["lr"], t.value) for t in study.trials)
with open("result.json", "w") as file:
    json.dump([values, {result}], file)
with open("where.json", "w") as file:
    json.dump(os.getpid() in [t.user_attrs["process"] for t in study.trials], file)
"""
PLAIN = "study.optimize(objective, n_trials=4)"
SHAPES = {
    "asks only": {},
    "data on the device": {"set_up": "X, start = X.to(DEVICE), start.to(DEVICE)"},
    "models kept by number": {
        "set_up": "kept = {}",
        "keep": "kept[trial.params['lr']] = model",
        "result": "kept[0.1][0].bias.device.type, kept[0.1][0].bias.tolist()",
    },
}


def run(yard, shape, how):
    parts = {"set_up": "", "keep": "", "result": "None"} | SHAPES[shape]
    yard.write("tune.py", SCRIPT.format(**parts, optimize=PLAIN))
    yard.python("tune.py")
    expected = (yard.dir / "result.json").read_text()
    if how == "run":
        done = yard("run", "tune.py", "--workers=2")
    else:
        call = "study = trialyard.optimize(objective, study=study, trials=4, workers=2)"
        yard.write("tune.py", SCRIPT.format(**parts, optimize=call))
        done = yard.python("tune.py")
    assert (yard.dir / "result.json").read_text() == expected
    assert "Warning" not in done.err
    return done


@pytest.mark.parametrize("how", ["run", "python"])
@pytest.mark.parametrize("shape", SHAPES)
def test_two_workers_give_what_the_script_gives_alone(yard, shape, how):
    done = run(yard, shape, how)
    assert not json.loads((yard.dir / "where.json").read_text()), done.err


def test_the_rest_of_a_script_draws_the_same_wherever_its_trials_ran(yard):
    draws = "torch.rand(2, device=DEVICE).tolist()"
    yard.write("tune.py", SCRIPT.format(set_up="", keep="", result=draws, optimize=PLAIN))
    results = set()
    for workers in (1, 2):
        yard("run", "tune.py", f"--workers={workers}")
        results.add((yard.dir / "result.json").read_text())
    assert len(results) == 1
