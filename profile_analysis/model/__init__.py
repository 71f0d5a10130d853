"""The data that readers produce: traces, samples, memory and series."""
