"""What is worth its time. Nothing here reads a clock or touches a tensor."""
