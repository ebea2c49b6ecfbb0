"""Jobs that train by steps, with all that makes resuming within an epoch hard."""

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from training import NoisyData, data, network, quick_fit

import trialyard
from trialyard.observers import AverageMeter


def shuffled(kind=DataLoader, **options):
    return kind(data(28, NoisyData), batch_size=4, shuffle=True, **options)


def parts(on_update):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=40)
    optimizer.register_step_post_hook(lambda *_: on_update(scheduler.last_epoch))
    return model, optimizer, scheduler


def by_fit(trial, on_update, train, **options):
    model, optimizer, scheduler = parts(on_update)
    options = {"scheduler": scheduler, "accumulate": 2, "val": shuffled()} | options
    best = quick_fit(trial, model, optimizer, train=train, **options)
    return best, [weights.tolist() for weights in model.parameters()]


def by_own_loop(trial, on_update, *loaders, wrap=lambda loader: loader, more=None, **options):
    model, optimizer, scheduler = parts(on_update)
    meter, decay = (
        AverageMeter(),
        torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1),
    )
    decay.optimizer.step()
    saved = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "meter": meter}
    saved |= {"decay": decay, **(more or {})}
    with trialyard.observe(trial, epochs=3, checkpoint=saved, resume_steps=True, **options) as run:
        for _ in run.epochs():
            meter.reset()  # These two run again when an epoch is resumed.
            decay.step()
            for loader in loaders:
                for x, y in run.steps(wrap(loader)):
                    loss = cross_entropy(model(x), y)
                    loss.backward()
                    meter.update(loss)
                    run.log(loss=loss)
                    if meter.count % 2 == 0:
                        optimizer.step()
                        scheduler.step()
                        optimizer.zero_grad()
            optimizer.zero_grad()
            checked = trialyard.evaluate(model, shuffled(), loss=cross_entropy)["eval_loss"]
            run.report(checked + meter.avg + decay.last_epoch)
    return run.best, [weights.tolist() for weights in model.parameters()]


BY_STEPS = {"epochs": None, "max_steps": 11, "eval_every_steps": 4}
JOBS = {
    "fit": lambda t, u, **o: by_fit(t, u, shuffled(), **o),
    "max_steps": lambda t, u, **o: by_fit(t, u, shuffled(), **BY_STEPS, **o),
    "loader workers": lambda t, u, **o: by_fit(t, u, shuffled(num_workers=2), **o),
    "observe": lambda t, u, **o: by_own_loop(t, u, shuffled(), **o),
}
