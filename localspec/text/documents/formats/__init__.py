"""The formats' readers, which run in the sandbox. Each has `read(data) -> Extracted`."""
