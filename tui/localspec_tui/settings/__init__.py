"""The settings of `settings.toml`, which the chat and the commands share."""
