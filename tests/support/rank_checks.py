"""What `fit` promises on two ranks. One trial runs all of these, since ranks are slow to start."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import whole_sets
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset

import trialyard

X = torch.randn(25, 3, generator=torch.Generator().manual_seed(1))
Y = X.sum(1, keepdim=True)
DATA = TensorDataset(X, Y)
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def fit(model, **options):
    defaults = {"train": DataLoader(DATA, 4), "val": [(X, Y)], "loss": mse_loss, "epochs": 1}
    defaults |= {"checkpoint": False, "progress": False, "tensorboard": False}
    return trialyard.fit(
        None, model, torch.optim.SGD(model.parameters(), 0.05), **defaults | options
    )


def train_in_one_process(model, optimizer, forward):
    for batch in list(DataLoader(DATA, 8)) * 2:
        optimizer.zero_grad()
        mse_loss(*forward(model, batch)).backward()
        optimizer.step()


def both(value):
    dist.all_gather_object(values := [None, None], value)
    return values


def the_whole_set():
    for seed in range(8):
        whole_sets.check(None, seed, dist.get_rank())


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return torch.rand(3), Y[index]


def own_noise_and_then_the_same_again():
    for options in {}, {"num_workers": 1, "generator": torch.Generator().manual_seed(0)}:
        model, seen = nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 1)), []
        model[0].register_forward_hook(lambda _, x, y, seen=seen: seen.append((x[0], y == 0)))
        fit(model, train=DataLoader(Noisy(X), 12, drop_last=True, **options))
        assert not any(map(torch.equal, *both(seen[0])))
        assert torch.equal(*both(torch.randperm(100)))


class Split(DistributedSampler):
    def __iter__(self):
        return (self.dataset[place] for place in super().__iter__())


def the_split_that_the_sampler_names():
    rank = dist.get_rank()
    for make in Split, lambda indices: SubsetRandomSampler(indices[rank::2]):
        model, seen = nn.Linear(3, 1), set()
        model.register_forward_pre_hook(
            lambda m, x, seen=seen: seen.update(x[0][:, 0].tolist() * m.training)
        )
        train, val = (DataLoader(DATA, 4, sampler=make(i)) for i in (range(17), range(18, 25)))
        close(fit(model, train=train, val=val), mse_loss(model.eval()(X[18:]), Y[18:]).item())
        assert set.union(*both(seen)) == set(X[:17, 0].tolist())
    every = DataLoader(DATA, 4, sampler=DistributedSampler(DATA, drop_last=True), drop_last=True)
    found = trialyard.evaluate(model, every, loss=mse_loss)["eval_loss"]
    close(found, mse_loss(model(X), Y).item())


def layers_that_thaw_and_freeze():
    def stepper():
        calls = iter(range(99))

        def forward(model, batch):
            call = next(calls) if model.training else 0
            model[0].requires_grad_(call in (2, 3, 6, 7))
            return model(batch[0]), batch[1]

        return forward

    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1))
    model[0].weight.data = torch.linalg.qr(torch.randn(3, 3)).Q  # Column-major.
    alone, forward = copy.deepcopy(model), stepper()
    fit(model, forward=stepper(), epochs=2)
    optimizer = torch.optim.SGD(alone.parameters(), 0.05)
    train_in_one_process(alone, optimizer, forward)
    close(model.state_dict(), alone.state_dict())


def a_schedule_sized_for_one_process():
    model, train = nn.Linear(3, 1), DataLoader(DATA, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * len(train))
    options = {"train": train, "val": train, "loss": mse_loss, "checkpoint": False}
    trialyard.fit(None, model, optimizer, epochs=2, scheduler=scheduler, **options)
    assert optimizer.param_groups[0]["lr"] == 0


def experts_a_sparse_table_and_a_bare_tensor():
    def make():
        torch.manual_seed(0)
        layers = [nn.Linear(3, 1), nn.Linear(3, 1), nn.Embedding(2, 3, sparse=True)]
        model, scale = nn.ModuleList(layers), torch.ones((), requires_grad=True)
        calls = iter(range(99))

        def forward(model, batch):
            x = batch[0] + model[2]((batch[0][:, 0] > 0).long())
            is_used = not model.training or next(calls) % 3 != 2
            return scale * (model[0](x) + (model[1](x) if is_used else 0)), batch[1]

        return model, torch.optim.SGD([*model.parameters(), scale], 0.05, 0.5), forward

    model, optimizer, forward = make()
    options = {"val": [(X, Y)], "loss": mse_loss, "epochs": 2, "checkpoint": False}
    trialyard.fit(None, model, optimizer, train=DataLoader(DATA, 4), forward=forward, **options)
    alone, optimizer, forward = make()
    train_in_one_process(alone, optimizer, forward)
    close(model.state_dict(), alone.state_dict())


def a_layer_that_only_a_filler_batch_uses():
    model, calls = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)]), iter(range(99))
    rank, optimizer = dist.get_rank(), torch.optim.Adam(model.parameters(), 0.1)

    def forward(model, batch):
        is_used = model.training and (rank == 1 or next(calls) == 0)
        return model[0](batch[0]) + (model[1](batch[0]) if is_used else 0), batch[1]

    options = {"val": [(X, Y)], "loss": mse_loss, "epochs": 1, "checkpoint": False}
    trialyard.fit(None, model, optimizer, train=[(X, Y)] * 3, forward=forward, **options)
    first, second = both(model[1].bias.item())
    assert first == second


def a_wrapper_of_ones_own():
    model = nn.Linear(3, 1)
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    for each in model, wrapped:
        fit(each, accumulate=3)
    close(wrapped.module.state_dict(), model.state_dict())

    wrapped = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(3))
    wrapped(X * dist.get_rank()).sum().backward()
    loader = DataLoader(TensorDataset(X, X), 4, sampler=DistributedSampler(X))
    found = trialyard.evaluate(wrapped, loader, loss=mse_loss)["eval_loss"]
    close(found, both(mse_loss(wrapped.module.eval()(X), X).item())[0])


def objective(trial):
    stock = dist.all_reduce

    def as_nccl(tensor):
        assert tensor.is_contiguous()
        stock(tensor)

    dist.all_reduce = as_nccl
    dist.init_process_group("gloo")
    the_whole_set()
    own_noise_and_then_the_same_again()
    the_split_that_the_sampler_names()
    layers_that_thaw_and_freeze()
    a_schedule_sized_for_one_process()
    experts_a_sparse_table_and_a_bare_tensor()
    a_layer_that_only_a_filler_batch_uses()
    a_wrapper_of_ones_own()
    return 0
