"""Who runs next: the scheduler, its sessions, and the prompts that it keeps."""
