"""Collectives and steps: from uprobes, from NCCL's Inspector log, and from the probe."""
