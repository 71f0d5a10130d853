"""An ordinary Lightning job on CPUs, with the faults of workload.py.

Without a launcher's variables, Lightning starts the other ranks of `--ranks` itself.
"""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from routine import parse_arguments
from workload import Tokens, Workload


class LanguageModel(lightning.LightningModule):
    def __init__(self, workload):
        super().__init__()
        self.workload = workload
        self.model = workload.model()

    def training_step(self, batch):
        loss = self.workload.after_forward(self.model(**batch).loss)
        self.workload.log_step(self.global_step, loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch).loss, sync_dist=True)
        self.workload.compute(training=False)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.workload.note("evaluation")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


class UploadedCheckpoint(ModelCheckpoint):
    def on_validation_end(self, trainer, module):
        super().on_validation_end(trainer, module)
        if not trainer.sanity_checking:
            module.workload.after_checkpoint()


def main():
    args = parse_arguments(__doc__)
    workload = Workload(args)
    saves = bool(args.save_every)
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=args.ranks,
        max_steps=args.steps,
        val_check_interval=args.save_every or None,
        limit_val_batches=None if saves else 0,
        callbacks=[UploadedCheckpoint(args.folder / "checkpoints")] if saves else [],
        enable_checkpointing=saves,
        logger=False,
        enable_progress_bar=False,
    )
    loaders = workload.loader(Tokens()), workload.loader(workload.held_out(args.ranks))
    trainer.fit(LanguageModel(workload), *loaders)


if __name__ == "__main__":
    main()
