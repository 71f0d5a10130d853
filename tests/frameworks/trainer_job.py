"""An ordinary Hugging Face Trainer job on CPUs, with the faults of workload.py."""

import tempfile

from transformers import Trainer, TrainingArguments
from workload import BATCH_SIZE, Tokens, Workload, parse_arguments


class ScoringTrainer(Trainer):
    def compute_loss(self, model, inputs, **keywords):
        loss = super().compute_loss(model, inputs, **keywords)
        self.workload.after_forward()
        self.workload.log_step(self.state.global_step, loss)
        return loss


def main():
    args = parse_arguments(__doc__)
    workload = Workload(args)
    arguments = TrainingArguments(
        # Nothing is saved there.
        output_dir=tempfile.gettempdir(),
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        max_steps=args.steps,
        per_device_train_batch_size=BATCH_SIZE,
        dataloader_num_workers=args.workers,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    trainer = ScoringTrainer(
        workload.model(), arguments, data_collator=workload.collate, train_dataset=Tokens()
    )
    trainer.workload = workload
    trainer.train()


if __name__ == "__main__":
    main()
