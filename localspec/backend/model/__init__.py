"""The parts of a loaded model: its weights, tokenizer, adapters and projector."""
