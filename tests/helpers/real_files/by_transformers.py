"""A float Llama in several shards. It is also the target of all the heads."""

from tests.helpers.real_files.sources import TEXT, logprobs_of, record, save_source

if __name__ == "__main__":
    model = save_source("transformers-llama", "llama", shard="150KB", num_hidden_layers=4)
    record("transformers-llama", text=TEXT, original=logprobs_of(model))
