"""Jobs of one process, each with one fault."""

import copy

import torch
import torch.nn.functional as F
from parts import Apply, Net, batches, loader, sgd, train
from torch import nn
from torch.utils.checkpoint import checkpoint


def blanked(step=5):
    """Batches of which one is all zeros, and so is all that a layer with no bias makes of it."""
    data = batches()
    data[step][0].zero_()
    return data


def unbiased(middle):
    model = Net(middle)
    model.body.bias = None
    return model


def root(x):
    return x.abs().sqrt()  # line: root


def ratio(x):
    return x / x.abs().sum(1, keepdim=True)  # line: ratio


def nan_label():
    data = [(x, torch.ones(4, 3)) for x, _ in batches()]
    data[5][1][0, 0] = float("nan")
    train(Net(), data, loss_of=nn.MSELoss())


def nan_while_preparing():
    train(Net(), ((ratio(x), y) for x, y in blanked()))


def forward_after_dropout():
    train(unbiased(nn.Sequential(nn.Dropout(0.2), Apply(ratio))), blanked())


def backward_in_model():
    train(unbiased(Apply(root)), blanked())


def backward_in_loss():
    model = nn.Linear(6, 3, bias=False)
    train(model, blanked(), loss_of=lambda out, y: root(out).mean())


def untaken_branch():
    def loss_of(out, y):
        return torch.where(out > 0, out.sqrt(), out).mean()  # line: where

    train(Net(), loss_of=loss_of)


def written_through_a_view():
    def middle(x):
        out = x.clone()
        out[:, :4].copy_(ratio(x[:, :4]))
        return out

    train(unbiased(Apply(middle)), blanked())


class Root(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.abs().sqrt()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * x.sign() / (2 * x.abs().sqrt())


def custom_function():
    model = nn.Linear(6, 3, bias=False)
    train(model, blanked(), loss_of=lambda out, y: Root.apply(out).mean())  # line: custom


def checkpointed(reentrant):
    inner = Apply(root)
    train(unbiased(Apply(lambda x: checkpoint(inner, x, use_reentrant=bool(reentrant)))), blanked())


def bfloat16():
    model = unbiased(Apply(ratio))
    optimizer = sgd(model)
    for x, y in blanked():
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def under_a_scaler():
    model = unbiased(Apply(ratio))
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    for x, y in blanked():
        optimizer.zero_grad()
        scaler.scale(100 * F.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()


def first_micro_batch():
    model = unbiased(Apply(root))
    optimizer = sgd(model)
    for place, (x, y) in enumerate(blanked(15)):
        F.cross_entropy(model(x), y).backward()
        if place % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()


def with_closure():
    model = unbiased(Apply(ratio))
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)
    for x, y in blanked()[:8]:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        optimizer.step(closure)


def two_optimizers():
    model = unbiased(Apply(root))
    first, second = sgd(model.body), sgd(model.head)
    for x, y in blanked():
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        second.step()
        first.step()


def no_module(update):
    w = torch.randn(6, 3, requires_grad=True)
    optimizer = torch.optim.SGD([w], 0.01) if update == "optimizer" else None
    for x, _ in blanked():
        root(x @ w).mean().backward()
        if optimizer:
            optimizer.step()
        elif update == "data":
            w.data -= 0.01 * w.grad
        else:
            with torch.no_grad():
                w -= 0.01 * w.grad
        w.grad = None


def no_optimizer():
    model = unbiased(Apply(ratio))
    for x, y in blanked(0):
        F.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
        model.zero_grad()


def in_the_optimizer():
    model = nn.Linear(6, 3)
    data = [(x * torch.arange(6), y) for x, y in batches()]
    train(model, data, torch.optim.Adam(model.parameters(), eps=0))


def after_backward():
    model = nn.Linear(6, 3)

    def normalise():
        model.weight.grad /= model.weight.grad.norm()

    train(model, blanked(), between=normalise)


def compiled(what):
    model = unbiased(Apply(ratio))
    if what == "model":
        train(torch.compile(model, backend="aot_eager"), blanked())
    else:
        loss_of = torch.compile(lambda out, y: F.cross_entropy(out, y), backend="aot_eager")
        train(model, blanked(), loss_of=loss_of)


def wrong_shape():
    data = batches()
    data[5] = torch.zeros(4, 7), data[5][1]
    train(Net(), data)


def replaced_head():
    model = Net()
    optimizer = sgd(model)
    model.head = nn.Linear(8, 3)
    train(model, optimizer=optimizer)


def layers_in_a_list():
    layers = [nn.Linear(8, 8)]
    middle = Apply(lambda x: layers[0](x))
    middle.layers = layers
    train(Net(middle))


def forgotten_module():
    encoder, classifier = nn.Linear(6, 8), nn.Linear(8, 3)
    train(lambda x: classifier(encoder(x)), optimizer=sgd(encoder))


def detached():
    train(Net(Apply(lambda x: x.detach())))


def optimizer_of_a_copy():
    model = Net()
    train(copy.deepcopy(model), optimizer=sgd(model))


def cleared_too_soon():
    model = Net()
    train(model, between=model.zero_grad)


def never_steps():
    model = Net()
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()


def cleared_every(period, start=0):
    model = Net()
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(60)):
        if step < start or not step % period:
            optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def one_optimizer_never_cleared():
    model = Net()
    first, second = sgd(model.body), sgd(model.head)
    for x, y in loader(24):
        first.zero_grad()
        F.cross_entropy(model(x), y).backward()
        first.step()
        second.step()
