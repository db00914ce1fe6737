"""Trained heads, which guess from the target's hidden states. `docs/heads.md` explains them."""
