"""A reader for each format. They run in the sandbox, and each has `read(data) -> Extracted`."""
