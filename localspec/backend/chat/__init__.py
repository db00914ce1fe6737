"""llama.cpp's chat templates, with the parsers that it derives from them."""
