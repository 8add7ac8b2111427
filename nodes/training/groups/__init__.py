"""A DDP or FSDP2 group as one worker. Its head has the run, and the other processes follow each call."""
