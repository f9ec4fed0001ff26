"""Other people's training loops: `trainers.py hugging_face|corrupt_rows|lightning [FAULT]`."""

import sys
import tempfile
from itertools import islice

import torch
import torch.nn.functional as F
from parts import Apply, Net, digest, loader
from torch import nn

LINES = [f"Line {n} of the ledger lists {3 * n + 1} sacks of grain." for n in range(48)]


def hugging_face(fault):
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    name = "distilbert/distilgpt2"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name),
    )
    model.transformer.wte.requires_grad_(False)
    rows = [tokenizer(line)["input_ids"][:10] for line in LINES]
    data = [{"input_ids": row, "labels": row} for row in rows]
    if fault == "nan":

        def hook(module, inputs, output):
            return output.log() if trainer.state.global_step == 2 else output  # line: hook

        model.transformer.h[3].mlp.register_forward_hook(hook)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=4 if fault else 12,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            warmup_steps=2,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=data)
        trainer.train()
    digest(model)


def corrupt_rows(fault):
    """6,000 shuffled and clipped steps. It prints the two rows of step 200 that it spoils."""
    from transformers import Trainer, TrainingArguments

    class Regressor(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def forward(self, features, labels):
            return {"loss": F.mse_loss(self.net(features), labels)}

    torch.manual_seed(0)
    x = torch.randn(48_000, 6)
    y = x[:, :3] / 2 + torch.randn(len(x), 3) / 20
    data = [{"features": x[row], "labels": y[row], "row": row} for row in range(len(x))]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": [], "use_cpu": True, "disable_tqdm": True}
        arguments = TrainingArguments(folder, num_train_epochs=1, learning_rate=0.02, **quiet)
        trainer = Trainer(Regressor(), arguments, train_dataset=data)
        batches = trainer.get_train_dataloader()
        batches.set_epoch(0)
        batch = next(islice(batches, 200, None))
        rows = [int((x == row).all(1).nonzero()) for row in batch["features"][[1, 6]]]
        y[rows] += 10 * bool(fault)
        print("rows", *sorted(rows))
        trainer.train()


def lightning(fault):
    import lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.1), Apply(F.relu)))

        def training_step(self, batch, index):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            if fault == "nan" and self.global_step == 7:
                loss = loss + (loss - loss).sqrt()  # line: sqrt
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, index):
            self.log("validation", F.cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.Adam((self.net.body if fault == "head" else self).parameters())

    torch.manual_seed(0)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(
        max_epochs=4, accelerator="cpu", accumulate_grad_batches=2, gradient_clip_val=1, **quiet
    )
    trainer.fit(model := Model(), loader(12), loader(2))
    digest(model)


if __name__ == "__main__":
    globals()[sys.argv[1]]("".join(sys.argv[2:]))
