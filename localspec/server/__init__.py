"""An OpenAI-compatible HTTP server around one model."""
