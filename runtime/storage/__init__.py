"""What a broker keeps on disk: a directory with a journal and a checkpoint."""
