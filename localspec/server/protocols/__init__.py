"""Each API that clients speak, as a translation to an `Ask` and from its `Answer`."""
