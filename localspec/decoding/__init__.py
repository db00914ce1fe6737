"""The draft-verify loop, and the planner that decides what is worth verifying."""
