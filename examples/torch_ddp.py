"""A data-parallel PyTorch job with one blank row in its data. It knows nothing of Stepgate.

stepgate check -- torchrun --standalone --nproc-per-node 2 examples/torch_ddp.py
stepgate run -- torchrun --standalone --nproc-per-node 2 examples/torch_ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class TopicModel(nn.Module):
    """Guesses a document's topic from how often it uses each word."""

    def __init__(self, words: int, topics: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(words, 32)
        self.out = nn.Linear(32, topics)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        shares = rows / rows.sum(dim=1, keepdim=True)
        return self.out(torch.relu(self.hidden(shares)))


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    topics = torch.randint(4, (1024,))
    counts = torch.poisson(3 * torch.rand(4, 20)[topics])
    counts[701] = 0  # An empty document.
    data = TensorDataset(counts, topics)
    loader = DataLoader(data, batch_size=16, sampler=DistributedSampler(data, shuffle=False))

    model = DistributedDataParallel(TopicModel(words=20, topics=4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(3):
        for rows, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(rows), labels)
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
