"""One sampler for every position of a step, with a file for each feature."""
