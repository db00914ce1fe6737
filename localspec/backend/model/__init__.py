"""A loaded model: its weights, tokenizer, adapters and projector."""
