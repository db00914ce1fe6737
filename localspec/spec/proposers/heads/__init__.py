"""Draft heads, which draft from the target's hidden states. `docs/heads.md` explains them."""
