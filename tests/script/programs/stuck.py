"""Jobs that know nothing of Stepgate. Each rank prints its pid once it is under way."""

import os
import sys
import time

import torch
import torch.distributed as dist


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if index == 2 and os.environ["RANK"] == "1":
            time.sleep(1000)  # line: row
        return torch.ones(1)


def train(rank, how, store=None):
    options = {"init_method": f"file://{store}", "rank": rank, "world_size": 2} if store else {}
    dist.init_process_group("gloo", **options)
    loader = torch.utils.data.DataLoader(Rows(), num_workers=1) if how == "loader" else None
    for step, value in enumerate(loader or (torch.ones(10**5) for _ in range(10**9))):
        if step == 1:
            os.write(1, f"pid {rank} {os.getpid()}\n".encode())
        if how == "sleeps" and step == 2 and rank == 1:
            time.sleep(1000)  # line: sleeps
        dist.all_reduce(value)  # line: reduces


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), sys.argv[1])
    else:
        torch.multiprocessing.spawn(train, tuple(sys.argv[1:]), nprocs=2)
