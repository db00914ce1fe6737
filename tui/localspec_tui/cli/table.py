"""The commands, known without importing them."""

# Each one's module in this folder, its function, and its line in the help.
COMMANDS = {
    "chat": ("chat", "chat", "Open the chat."),
    "run": ("run", "run", "Print one reply, or answer a file of prompts."),
    "pull": ("pull", "pull", "Fetch a model and its draft."),
    "list": ("library", "list_models", "Show the models and draft heads on this machine."),
    "show": ("show", "show", "Show where a model would go and why, without loading it."),
    "catalog": ("library", "show_catalog", "Show the models that can be pulled by name."),
    "import": ("pull", "import_models", "Register GGUF files, or convert safetensors."),
    "rm": ("library", "remove", "Delete a pulled model, or forget an imported one."),
    "pair": ("pair", "pair", "Rank the drafts for a target, or judge one."),
    "bench": ("bench", "bench", "Measure what speculation gains on this machine."),
    "serve": ("serve", "serve", "Serve OpenAI, Anthropic, Ollama and llama.cpp clients."),
    "ps": ("ps", "ps", "Show the models that a server has loaded."),
    "worker": ("worker", "worker", "Lend this machine's devices to another's --rpc."),
    "cache": ("cache", "cache", "Show or delete the long prompts that are kept on disk."),
    "doctor": ("doctor", "doctor", "Check the build and the machine."),
}

# A test holds this to what the parser would print.
HELP = """\
Usage: localspec [OPTIONS] COMMAND [ARGS]...

  Run a language model on this machine, faster. With no command, opens the
  chat.

Options:
  --version             Print the version.
  --continue            Reopen the last chat.
  --install-completion  Install completion for the current shell.
  --show-completion     Show completion for the current shell, to copy it or
                        customize the installation.
  -h, --help            Show this message and exit.

Commands:
""" + "\n".join(f"  {name:9}{summary}" for name, (*_, summary) in COMMANDS.items())
