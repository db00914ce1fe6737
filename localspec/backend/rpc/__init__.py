"""Both ends of llama.cpp's RPC back end, which computes on another machine."""
