"""The commands and the chat. This package is internal: programs import `localspec`."""
