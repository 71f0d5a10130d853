"""The rules that turn a profile into findings: a problem, its cost and advice. One module for each family."""
