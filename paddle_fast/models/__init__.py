"""Private: one file per family turns a checkpoint into a description and weights."""
