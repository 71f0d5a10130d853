"""Uprobes on the entry of functions in a job's libraries. BCC compiles them, and each watches one process."""
