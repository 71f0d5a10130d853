"""Taking batches from agents: validate, store, acknowledge."""
