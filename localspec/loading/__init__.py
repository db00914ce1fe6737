"""Which models, where they go, and opening them."""
