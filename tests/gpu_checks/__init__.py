"""Checks of rankwatch's CUDA and NCCL paths. Each runs on a real GPU, and in CI on the timed one."""
