"""The functions behind the chat's commands. An error that one raises is shown in the transcript."""
