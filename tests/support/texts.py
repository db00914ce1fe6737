import random


def noise(length, seed=0):
    """A text that resembles no other. A tiny model reads each letter as a token."""
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=length))


def finished(reply):
    reply.text()
    return reply
