"""Private: checks, devices, tensors and settings files, which every other folder uses."""
