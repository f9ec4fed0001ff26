"""A script whose loader's child is spawned, and so imports it and makes its optimizer again."""

from parts import Net, loader, sgd, train
from torch.utils.data import default_collate

import stepgate

stepgate.connect()
model = Net()
optimizer = sgd(model)


def collate(rows):
    x, y = default_collate(rows)
    model(x)
    return x, y


if __name__ == "__main__":
    data = loader(12, num_workers=1, collate_fn=collate, multiprocessing_context="spawn")
    train(model, data, optimizer)
