"""Private: packs, quantises and splits weights, and notices when they change."""
