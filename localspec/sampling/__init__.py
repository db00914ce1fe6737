"""From logits to a token, under a constraint."""
