"""Megatron-Core's own 1F1B schedule, parallel layers and gradient buckets, over two stages."""

import torch
import torch.distributed as dist
import training
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_config import TransformerConfig

STAGES = 2
options = training.start(tensor_size=2, micro_batches=4)
parallel_state.initialize_model_parallel(options.tensor_size, STAGES)
tensor_parallel.model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=options.layers,
    hidden_size=options.width,
    num_attention_heads=4,
    pipeline_dtype=torch.float32,
    tensor_model_parallel_size=options.tensor_size,
    pipeline_model_parallel_size=STAGES,
    perform_initialization=False,
    finalize_model_grads_func=finalize_model_grads,
)


class Stage(MegatronModule):
    """Blocks of a column-parallel and a row-parallel layer, as in a transformer's MLP."""

    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False

    def __init__(self):
        super().__init__(config)
        self.pre_process = parallel_state.is_pipeline_first_stage()
        self.post_process = parallel_state.is_pipeline_last_stage()
        shared = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": False}
        self.layers, width = torch.nn.ModuleList(), options.width
        for _ in range(options.layers // STAGES // 2):
            self.layers.append(tensor_parallel.ColumnParallelLinear(width, width, **shared))
            self.layers.append(
                tensor_parallel.RowParallelLinear(width, width, input_is_parallel=True, **shared)
            )

    def set_input_tensor(self, tensors):
        [self.received] = tensors

    def forward(self, hidden):
        hidden = hidden if self.pre_process else self.received
        for layer in self.layers:
            hidden = layer(hidden)[0].relu()
        return hidden


model = DistributedDataParallel(
    config, DistributedDataParallelConfig(overlap_grad_reduce=True), Stage().cuda()
)
config.no_sync_func = model.no_sync
optimizer = training.optimizer_for(model)
share = (options.micro_batches + STAGES - 1) / STAGES / options.tensor_size
inputs = training.batch(options, share).unsqueeze(1)


def loss_of(output):
    loss = output.square().mean()
    return loss, {"loss": loss.detach()}


def step():
    model.zero_grad_buffer()
    get_forward_backward_func()(
        forward_step_func=lambda _, stage: (stage(inputs), loss_of),
        data_iterator=None,
        model=model,
        num_microbatches=options.micro_batches,
        seq_length=len(inputs),
        micro_batch_size=1,
        forward_only=False,
    )
    # As for the norm of the gradients.
    dist.all_reduce(norm := torch.ones(1, device="cuda"))
    optimizer.step()
    return norm


training.train(options, step)
