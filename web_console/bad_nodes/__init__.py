"""The ranking of the machines and GPUs that keep harming jobs."""
