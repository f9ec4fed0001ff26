"""Faults that raise no error, and healthy jobs that look like them.

`FAULTS` and `ALIKE` list them by kind. A fault's line is labelled with its function's name.
"""

import collections
import itertools
import random
import threading

import numpy as np
import torch
import torch.nn.functional as F
from parts import Apply, Net, batches, digest, loader, sgd, train
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset


def fit(model, loss_of, data=None, optimizer=None):
    optimizer = optimizer or sgd(model, 0.01)
    for batch in batches(8) if data is None else data:
        optimizer.zero_grad()
        loss_of(*batch).backward()
        optimizer.step()
    digest(model)


# broadcast_loss


def column_in_mse():
    model, criterion = nn.Linear(6, 1), nn.MSELoss()
    fit(model, lambda x, y: criterion(model(x), y.float()))  # line: column_in_mse


def column_by_hand():
    model = nn.Linear(6, 1)

    def loss_of(x, y):
        error = y.float().view(-1, 1) - model(x).squeeze()  # line: column_by_hand
        return error.abs().sum() / len(x)

    fit(model, loss_of)


def crossed_target():
    model = Net()

    def loss_of(x, y):
        values = model(x)
        wanted = x[:, :1] + 0.9 * values.detach().max(1).values  # line: crossed_target
        return F.smooth_l1_loss(values.gather(1, y[:, None]), wanted)

    fit(model, loss_of)


def energy_distance():
    model = nn.Linear(6, 1)
    fit(model, lambda x, y: (model(x).squeeze(1)[:, None] - y.float()).abs().mean())


def nearest_target():
    model = nn.Linear(6, 1)
    fit(model, lambda x, y: (model(x) - y.float()).square().min(1).values.mean())


# double_softmax


def softmax_layer():
    model = nn.Sequential(Net(), nn.Softmax(1))
    fit(model, lambda x, y: F.cross_entropy(model(x), y))  # line: softmax_layer


def sigmoid_twice():
    model, criterion = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()), nn.BCEWithLogitsLoss()
    fit(model, lambda x, y: criterion(model(x).squeeze(1), (y > 0).float()))  # line: sigmoid_twice


def normalised_by_hand():
    model = Net()

    def loss_of(x, y):
        powers = model(x).exp()
        scores = F.log_softmax(powers / powers.sum(1, keepdim=True), 1)  # line: normalised_by_hand
        return F.nll_loss(scores, y)

    fit(model, loss_of)


def distillation():
    model = Net(nn.Softmax(1))
    fit(model, lambda x, y: F.cross_entropy(model(x).log_softmax(1), x[:, :3].softmax(1)))


def probabilities_where_wanted():
    model = nn.Sequential(Net(), nn.Sigmoid())
    fit(model, lambda x, y: F.binary_cross_entropy(model(x), (x[:, :3] > 0).float()))


# batch_mixing


class Reader(nn.Module):
    """Reads 5 positions of 6 features."""

    def __init__(self, layer, read):
        super().__init__()
        self.layer, self.read, self.head = layer, read, nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.read(self.layer, x))


def reads(layer, read, *, with_loader=False):
    model, data = Reader(layer, read), (torch.randn(64, 5, 6), torch.randint(3, (64,)))
    pairs = zip(data[0].split(8), data[1].split(8), strict=True)
    source = DataLoader(TensorDataset(*data), 8) if with_loader else pairs
    fit(model, lambda x, y: F.cross_entropy(model(x), y), source)


def lstm_across_the_batch():
    reads(nn.LSTM(6, 6), lambda layer, x: layer(x)[0][:, -1])  # line: lstm_across_the_batch


def encoder_across_the_batch():
    encoder = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.3)
    reads(encoder, lambda e, x: e(x).mean(1), with_loader=True)  # line: encoder_across_the_batch


def view_for_transpose():
    def read(layer, x):
        by_time = x.view(5, 8, 6)  # line: view_for_transpose
        return layer(by_time)[1][0]

    reads(nn.GRU(6, 6), read)


def softmax_over_rows():
    def read(layer, x):
        weights = layer(x).softmax(0)  # line: softmax_over_rows
        return (weights * x).sum(1)

    reads(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(5), nn.ReLU(inplace=True)), read)


def mean_over_rows():
    def read(layer, x):
        hidden = layer(x)
        return (hidden - hidden.mean(0)).sum(1)  # line: mean_over_rows

    reads(nn.Linear(6, 6), read)


def running_centre():
    centre = [0.0]

    def read(layer, x):
        hidden = layer(x)
        centre[0] = 0.9 * centre[0] + 0.1 * hidden.detach().mean(0)
        return (hidden - centre[0]).sum(1)

    reads(nn.Linear(6, 6), read)


def time_major_inside():
    reads(nn.GRU(6, 6, 2, dropout=0.5), lambda layer, x: layer(x.transpose(0, 1))[1][-1])


def normalised_and_checkpointed():
    layer = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(5), nn.Dropout(0.5))
    reads(
        layer,
        lambda layer, x: checkpoint(layer, x, use_reentrant=False).view(-1, 6).view(8, 5, 6).sum(1),
    )


def graph_convolution():
    edges, model = torch.rand(4, 4), Net(Apply(lambda x: edges @ x))
    fit(model, lambda x, y: F.cross_entropy(model(x), y))


def mixed_up():
    model = Net(Apply(lambda x: 0.7 * x + 0.3 * x[torch.arange(4).roll(1)]))
    fit(model, lambda x, y: F.cross_entropy(model(x), y), loader())


# future_leak


class Speller(nn.Module):
    def __init__(self, layer, mix):
        super().__init__()
        self.embed, self.layer, self.mix, self.head = (
            nn.Embedding(20, 8),
            layer,
            mix,
            nn.Linear(8, 20),
        )

    def forward(self, tokens):
        hidden = self.embed(tokens)
        return self.head(hidden + self.mix(self.layer, hidden))


def spells(layer, mix, labels_of=lambda tokens: tokens[:, 1:]):
    model, data = Speller(layer, mix), [[torch.randint(20, (4, 13))] for _ in range(8)]
    fit(
        model,
        lambda t: F.cross_entropy(model(t[:, :-1]).flatten(0, 1), labels_of(t).flatten()),
        data,
    )


def attends(layer, x, mask=None, **options):
    x = layer(x)[:, None]
    return F.scaled_dot_product_attention(x, x, x, mask, 0.2, **options)[:, 0]  # line: no_mask


def no_mask():
    spells(nn.Linear(8, 8), attends)


def padded_on_both_sides():
    spells(nn.Conv1d(8, 8, 3, padding=1), lambda c, x: c(x.mT).mT)  # line: padded_on_both_sides


def mask_off_by_one():
    def mix(layer, x):
        hidden = torch.ones(12, 12).triu(2).bool()
        scores = (layer(x) @ x.mT).masked_fill(hidden, -torch.inf)  # line: mask_off_by_one
        return (scores / 8).softmax(-1) @ x

    spells(nn.Linear(8, 8), mix)


def causal():
    spells(nn.Linear(8, 8), lambda layer, x: attends(layer, x, is_causal=True))


def padded_on_the_left():
    spells(nn.Conv1d(8, 8, 3, padding=2), lambda conv, x: conv(x.mT)[..., :-2].mT)


def masked_language_model():
    spells(nn.Linear(8, 8), attends, lambda tokens: tokens[:, :-1])


def autoencoder():
    words, out = nn.Embedding(20, 8), nn.Linear(8, 20)
    encoder, decoder = (nn.GRU(8, 8, batch_first=True) for _ in range(2))
    model = Apply(lambda t: out(decoder(words(t[:, :-1]), encoder(words(t))[1])[0]).flatten(0, 1))
    model.parts = nn.ModuleList([words, out, encoder, decoder])
    train(model, [(t, t[:, 1:].flatten()) for t in torch.randint(20, (12, 16, 10))])


def prefix_sees_itself():
    mask = torch.ones(12, 12).tril().bool()
    mask[:, :6] = True
    spells(
        nn.Linear(8, 8),
        lambda layer, x: attends(layer, x, mask),
        lambda tokens: tokens[:, 1:].where(torch.arange(12) >= 5, -100),
    )


# wrong_mode


def regularised():
    return Net(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3)))


def epochs(model, after_each, before_each=lambda: None):
    optimizer = sgd(model)
    for _ in range(3):
        before_each()
        for x, y in loader():
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()  # line: left_in_eval
            optimizer.step()
        with torch.no_grad():
            after_each(*batches(1, seed=5)[0])
    digest(model)


def left_in_eval():
    model = Net(nn.BatchNorm1d(8))
    epochs(model, lambda x, y: model.eval()(x))


def never_in_train():
    model = Net(nn.Dropout(0.3)).eval()
    fit(model, lambda x, y: F.cross_entropy(model(x), y))  # line: never_in_train


def accuracy_in_train():
    model = regularised()
    epochs(model, lambda x, y: (model(x).argmax(1) == y).sum())  # line: accuracy_in_train


def loss_in_train():
    model, criterion = (
        Net(Apply(lambda x: F.dropout(x, 0.3, model.training))),
        nn.CrossEntropyLoss(),
    )
    epochs(model, lambda x, y: criterion(model(x), y).item())  # line: loss_in_train


def validated_rightly():
    model = regularised()
    epochs(model, lambda x, y: F.cross_entropy(model.eval()(x), y), model.train)


def statistics_frozen():
    model = Net(nn.BatchNorm1d(8))
    epochs(model, lambda x, y: model.eval()(x), model.eval)


def monte_carlo_dropout():
    model = regularised()
    epochs(
        model, lambda x, y: F.cross_entropy(torch.stack([model(x) for _ in range(4)]).mean(0), y)
    )


def acts_in_train():
    model = regularised()
    epochs(model, lambda x, y: torch.multinomial(model(x).softmax(1), 1).tolist())


# clipped_before_unscale


def scaled(between, optimizers=1):
    model, scaler = Net(), torch.amp.GradScaler("cpu", 1024.0)
    parts = [model] if optimizers == 1 else [model.body, model.head]
    steppers = [sgd(part) for part in parts]
    for x, y in batches(8):
        model.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        between(model, scaler, *steppers)
        for each in steppers:
            scaler.step(each)
        scaler.update()
    digest(model)


def unscaled_too_late():
    def between(model, scaler, optimizer):
        nn.utils.clip_grad_value_(model.parameters(), 0.5)  # line: unscaled_too_late
        scaler.unscale_(optimizer)

    scaled(between)


def only_one_unscaled():
    def between(model, scaler, body, head):
        scaler.unscale_(body)
        nn.utils.clip_grad_norm_(model.head.parameters(), 1.0)  # line: only_one_unscaled

    scaled(between, 2)


def limit_times_the_scale():
    scaled(
        lambda model, scaler, _: nn.utils.clip_grad_norm_(
            model.parameters(), 0.1 * scaler.get_scale()
        )
    )


def two_share_a_scaler():
    def between(model, scaler, body, head):
        scaler.unscale_(body)
        nn.utils.clip_grad_norm_(model.body.parameters(), 0.01)

    scaled(between, 2)


def only_measures_the_norm():
    scaled(lambda model, *_: nn.utils.clip_grad_norm_(model.parameters(), torch.inf))


# memory_growth


def keeps(keep):
    model = Net()
    optimizer = sgd(model)
    for x, y in batches(60):
        optimizer.zero_grad()
        logits = model(x)  # line: list_of_outputs
        loss = F.cross_entropy(logits, y)
        loss.backward()
        optimizer.step()
        keep(logits, loss)
    digest(model)


def list_of_outputs():
    kept = []
    keeps(lambda logits, loss: kept.append(logits))


def moving_average():
    average = [0.0]

    def keep(logits, loss):
        average[0] = 0.9 * average[0] + 0.1 * loss  # line: moving_average

    keeps(keep)


def detached():
    kept = []
    keeps(lambda logits, loss: kept.append((logits.detach(), loss.item())))


def short_window():
    kept = collections.deque(maxlen=20)
    keeps(lambda logits, loss: kept.append(loss))


def only_garbage():
    import gc

    def keep(logits, loss):
        cycle = [loss]
        cycle.append(cycle)

    gc.disable()
    keeps(keep)


# repeated_data


class Stream(IterableDataset):
    def __init__(self, rows_of):
        self.rows_of, self.epoch = rows_of, 0

    def __iter__(self):
        return ((row, 0) for row in self.rows_of(self))


class Shuffled(Stream):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Noisy(Dataset):
    def __init__(self, noise):
        self.noise, self.generator = noise, np.random.default_rng(0)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return ROWS[index] + self.noise(self), 0


ROWS = torch.randn(256, 6, generator=torch.Generator().manual_seed(0))


def passes(source, before_each=lambda epoch: None):
    model = Net()
    optimizer = sgd(model)
    for epoch in range(3):
        before_each(epoch)
        for x, y in source:  # line: passes
            optimizer.zero_grad()
            (F.cross_entropy(model(x), y) + 1).backward()
            optimizer.step()
    digest(model)


def by_epoch(stream):
    return ROWS[torch.randperm(256, generator=torch.Generator().manual_seed(stream.epoch))]


def table():
    return TensorDataset(ROWS, torch.zeros(256, dtype=torch.long))


def whole_stream_in_each_worker():
    passes(DataLoader(Stream(lambda _: ROWS), 16, num_workers=2))


def set_epoch_misses_the_workers():
    stream = Shuffled(by_epoch)
    passes(DataLoader(stream, 16, num_workers=1, persistent_workers=True), stream.set_epoch)


def seeded_before_each_epoch():
    passes(DataLoader(table(), 16, shuffle=True), lambda _: torch.manual_seed(1))


def workers_share_a_generator():
    passes(DataLoader(Noisy(lambda data: data.generator.normal()), 8, shuffle=True, num_workers=2))


def epochs_share_a_seed():
    noisy = Noisy(lambda _: random.random())
    passes(DataLoader(noisy, 8, num_workers=1, worker_init_fn=random.seed))


def stream_split_by_worker():
    passes(
        DataLoader(
            Stream(lambda _: ROWS[torch.utils.data.get_worker_info().id :: 2]), 16, num_workers=2
        )
    )


def stream_of_few_values():
    passes(DataLoader(Stream(lambda _: ROWS[torch.randint(24, (256,))]), 16, num_workers=2))


def set_epoch_is_called():
    sampler = DistributedSampler(table(), 2, 0)
    passes(DataLoader(sampler.dataset, 16, sampler=sampler), sampler.set_epoch)


def set_epoch_reaches_new_workers():
    stream = Shuffled(by_epoch)
    passes(DataLoader(stream, 16, num_workers=1), stream.set_epoch)


def workers_seeded_by_pytorch():
    passes(DataLoader(Noisy(lambda _: np.random.normal() + random.random()), 8, num_workers=2))


def unshuffled():
    passes(DataLoader(table(), 16))


# lost_updates


def in_16_bits(dtype, make_optimizer, rate_at=lambda step: 1):
    model = Net().to(dtype)
    optimizer = make_optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_at)
    for x, y in batches(40):
        optimizer.zero_grad()
        F.cross_entropy(model(x.to(dtype)), y).backward()
        optimizer.step()  # line: in_16_bits
        scheduler.step()
    digest(model)


def adam_in_bfloat16():
    in_16_bits(torch.bfloat16, lambda weights: torch.optim.AdamW(weights, 5e-5))


def sgd_in_float16():
    in_16_bits(torch.float16, lambda weights: torch.optim.SGD(weights, 1e-4))


def large_steps_in_bfloat16():
    in_16_bits(torch.bfloat16, lambda weights: torch.optim.AdamW(weights, 2e-2))


def warms_up_in_bfloat16():
    in_16_bits(
        torch.bfloat16, lambda w: torch.optim.AdamW(w, 2e-2), lambda n: min(1, (n / 30) ** 4)
    )


def small_steps_under_autocast():
    model = Net()

    def loss_of(x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(model(x), y)

    fit(model, loss_of, batches(40), torch.optim.AdamW(model.parameters(), 1e-5))


# zero_learning_rate


def scheduled(make_scheduler):
    model = Net()
    optimizer = sgd(model)
    scheduler = make_scheduler(optimizer)
    for batch in batches(100):
        train(model, [batch], optimizer)
        scheduler.step()
    digest(model)


def decays_too_soon():
    scheduled(lambda it: torch.optim.lr_scheduler.PolynomialLR(it, 25))  # line: decays_too_soon


def stepped_for_each_batch():
    scheduled(lambda it: torch.optim.lr_scheduler.StepLR(it, 3))  # line: stepped_for_each_batch


def from_zero_and_back():
    scheduled(
        lambda it: torch.optim.lr_scheduler.LambdaLR(it, lambda n: max(0, min(n - 20, 95 - n)) / 40)
    )


def pauses():
    scheduled(lambda it: torch.optim.lr_scheduler.LambdaLR(it, lambda n: not 10 < n < 40))


def counts_its_hooks(name):
    """Prints how often every kind of hook ran, in one of the jobs above."""
    counts = itertools.count()

    def forward(module, inputs, output):
        next(counts)
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(lambda _: next(counts) and None)

    nn.modules.module.register_module_forward_hook(forward)
    globals()[name]()
    print(next(counts))


def draws_on_another_thread():
    """Only the thread draws while the model trains, so its numbers are those of the seed."""
    model = Reader(nn.Linear(6, 6), lambda layer, x: layer(x).tanh().mean(1))
    pairs = list(zip(torch.randn(8, 8, 5, 6), torch.randint(3, (8, 8)), strict=True))
    drawn, done, twin = [], threading.Event(), torch.Generator()
    twin.set_state(torch.get_rng_state())

    def draw():
        while not done.is_set():
            drawn.append(int(torch.randint(2**40, ())))

    (thread := threading.Thread(target=draw)).start()
    try:
        fit(model, lambda x, y: F.cross_entropy(model(x), y), pairs)
    finally:
        done.set()
        thread.join()
    assert drawn and drawn == [int(torch.randint(2**40, (), generator=twin)) for _ in drawn]
