"""Fine-tunes a small GPT under FSDP2, on prompts and their answers. It knows nothing of Stepgate.

One prompt is so long that its answer is cut off. `stepgate demo torch` runs this, and so does

stepgate run -- torchrun --standalone --nproc-per-node 2 examples/torch_fsdp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, DistributedSampler

WORDS, WIDTH, CONTEXT, SEPARATOR, PADDING = 32, 32, 16, 1, 0


class Reversals(Dataset[dict[str, torch.Tensor]]):
    """Each answer is its prompt backwards."""

    def __init__(self) -> None:
        lengths = torch.randint(3, 8, (512,))
        lengths[333] = 20
        self.prompts = [torch.randint(2, WORDS, (length,)).tolist() for length in lengths.tolist()]

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        prompt = self.prompts[row]
        text = [*prompt, SEPARATOR, *reversed(prompt), *[PADDING] * CONTEXT]
        words = torch.tensor(text[: CONTEXT + 1])
        is_answer = (torch.arange(CONTEXT) >= len(prompt)) & (words[1:] != PADDING)
        return {"tokens": words[:-1], "labels": words[1:], "mask": is_answer.float()}


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, 0.0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(
        self, tokens: torch.Tensor, labels: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        hidden = self.words(tokens) + self.places(torch.arange(CONTEXT))
        future = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            hidden = block(hidden, future, is_causal=True)
        losses = F.cross_entropy(self.head(hidden).transpose(1, 2), labels, reduction="none")
        per_answer = (losses * mask).sum(dim=1) / mask.sum(dim=1)
        return per_answer.mean()


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data, model = Reversals(), GPT()
    loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data, shuffle=False))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, batch in enumerate(loader):
        optimizer.zero_grad()
        loss = model(**batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
