"""The layouts of Megatron-Core and DeepSpeed, for jobs on the timed GPU."""

from tests.frameworks import packages

# By name, the script and its arguments.
FRAMEWORK_LAYOUTS = {
    "megatron_tensor": ("megatron_core", "--tensor-size", 2),
    "megatron_data": ("megatron_core", "--tensor-size", 1),
    "zero2": ("deepspeed_zero", "--stage", 2),
    "zero3": ("deepspeed_zero", "--stage", 3),
}


def installed():
    """Return a folder for PYTHONPATH that has both."""
    return packages.installed("deepspeed")
