"""The settings of `settings.toml`, which the chat, the commands and the server share."""
