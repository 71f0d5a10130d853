"""An ordinary Hugging Face Trainer job on CPUs, with the faults of workload.py."""

import tempfile

from routine import BATCH_SIZE, parse_arguments
from transformers import Trainer, TrainerCallback, TrainingArguments
from workload import Tokens, Workload


class ScoringTrainer(Trainer):
    def compute_loss(self, model, inputs, **keywords):
        result = super().compute_loss(model, inputs, **keywords)
        if not model.training:
            self.workload.compute(training=False)
            return result
        loss = self.workload.after_forward(result)
        self.workload.log_step(self.state.global_step, loss)
        return loss


class Uploads(TrainerCallback):
    def __init__(self, workload):
        self.workload = workload

    def on_evaluate(self, *_, **__):
        self.workload.note("evaluation")

    def on_save(self, *_, **__):
        self.workload.after_checkpoint()


def main():
    args = parse_arguments(__doc__)
    workload = Workload(args)
    strategy = "steps" if args.save_every else "no"
    arguments = TrainingArguments(
        # Without --save-every, nothing is saved there.
        output_dir=str(args.folder or tempfile.gettempdir()),
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        max_steps=args.steps,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        dataloader_num_workers=args.workers,
        eval_strategy=strategy,
        eval_steps=args.save_every,
        save_strategy=strategy,
        save_steps=args.save_every,
        save_total_limit=2,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = ScoringTrainer(
        workload.model(),
        arguments,
        data_collator=workload.collate,
        train_dataset=Tokens(),
        eval_dataset=workload.held_out(arguments.world_size),
        callbacks=[Uploads(workload)],
    )
    trainer.workload = workload
    trainer.train()


if __name__ == "__main__":
    main()
