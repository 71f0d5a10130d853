"""Run one job or one node through all the stages, and checkpoint it."""
