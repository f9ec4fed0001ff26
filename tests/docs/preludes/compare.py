import sys
from pathlib import Path

from stepgate_client import trace

Path("train.py").write_text("""
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
""")
trace([sys.executable, "train.py"], "traces/reference", steps="0:3")
