"""All that a terminal sees: the commands and the chat. Internal: programs import `localspec`."""
