"""llama.cpp's low-level interface. Its assertions abort the process, so input is checked here."""
