"""The engine, which schedules requests, runs their steps and caches their prompts."""
