"""Train one model on many machines over ordinary networks."""
