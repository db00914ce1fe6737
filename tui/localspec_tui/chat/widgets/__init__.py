"""The areas of the conversation screen. They show what they are given, and store nothing."""
