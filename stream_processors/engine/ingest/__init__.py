"""Stage 1: put batches in order of event time, learn who is in the job, and decode events into columns."""
