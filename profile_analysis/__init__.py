"""Reads recorded profiles and finds what is wrong with them. Private: it may change in any release.

Data passes through the folders in this order:

1. `readers` recognises each file's format and parses it.
2. `model` holds what was read: traces, stack samples, memory pools and series.
3. `per_rank` analyses one trace: its steps, kernels, idle time and stacks.
4. `cross_rank` matches the collectives of several ranks, aligns their clocks and groups stack dumps.
5. `findings` names each problem, with its cost and advice.
6. `export` writes the results as JSON, or as a trace for Perfetto.
7. `diff` compares the results of two or more runs.
8. `report` renders an analysis or a comparison as HTML.

`analysis.py` is the entry point, and runs stages 1 to 5. `support` has helpers that any stage may use.
"""
