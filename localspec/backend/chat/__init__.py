"""llama.cpp's chat templates, with the grammars and parsers that it derives from them."""
