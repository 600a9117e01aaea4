"""The transformer, its log-probs and its Hugging Face weights."""
