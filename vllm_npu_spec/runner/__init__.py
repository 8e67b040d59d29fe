"""From a scheduler output to tokens: requests, the step, its launch and its outputs."""
