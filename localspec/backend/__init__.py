"""The back end is the only package that calls llama.cpp.

llama.cpp's assertions abort the process, so input is checked here.
"""
