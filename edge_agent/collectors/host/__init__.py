"""CPU, memory and cgroups."""
