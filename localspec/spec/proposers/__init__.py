"""The proposers, each of which drafts tokens in its own way."""
