"""Private: one file for each family turns its settings and names into a description."""
