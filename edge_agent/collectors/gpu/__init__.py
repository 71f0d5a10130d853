"""GPUs, through NVML and DCGM."""
