"""The tree of guesses, and all that guess."""
