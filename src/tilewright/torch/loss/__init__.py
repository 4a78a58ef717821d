"""A linear layer with its cross-entropy, which never holds all the logits; and language models' heads that use it."""
