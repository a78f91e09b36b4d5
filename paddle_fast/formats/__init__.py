"""Private: reads the files of checkpoints and of exported folders."""
