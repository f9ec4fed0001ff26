"""The contract's model in PyTorch."""

import common
import torch

import stepgate


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor(common.START))

    def forward(self, x):
        features = torch.log(x)  # line: log
        return features @ self.w


def train(address, batches):
    if address:
        stepgate.connect(address)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), common.RATE)
    for step, (x, y) in enumerate(batches):
        stepgate.set_epoch(step // common.STEPS_PER_EPOCH)
        common.tell(step)
        optimizer.zero_grad()
        loss = (model(torch.tensor(x)) - torch.tensor(y)).square().mean()
        loss.backward()
        optimizer.step()
        if step + 1 == common.HEALTHY_STEPS:
            common.report(model.w.detach())


common.main(train)
