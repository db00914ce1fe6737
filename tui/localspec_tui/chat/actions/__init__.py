"""What each command does. An error that one raises is shown in the transcript."""
