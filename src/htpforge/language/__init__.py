"""Language models: from a Hugging Face folder to static graphs with a KV cache, and their text."""
