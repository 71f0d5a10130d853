"""An ordinary Lightning job on CPUs, with the faults of workload.py."""

import os

import lightning
import torch
from workload import BATCH_SIZE, Tokens, Workload, parse_arguments


class LanguageModel(lightning.LightningModule):
    def __init__(self, workload):
        super().__init__()
        self.workload = workload
        self.model = workload.model()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.workload.after_forward()
        self.workload.log_step(self.global_step, loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def main():
    args = parse_arguments(__doc__)
    workload = Workload(args)
    loader = torch.utils.data.DataLoader(
        Tokens(), BATCH_SIZE, collate_fn=workload.collate, num_workers=args.workers
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=int(os.environ.get("WORLD_SIZE", "1")),
        max_steps=args.steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(LanguageModel(workload), loader)


if __name__ == "__main__":
    main()
