"""llama.cpp's samplers."""
