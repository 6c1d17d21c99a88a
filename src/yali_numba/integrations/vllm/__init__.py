"""vLLM: a platform whose tensor, data and expert groups each run on a Comm."""
