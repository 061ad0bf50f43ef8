"""The name, keys and version of every stored file. docs/formats.md describes them."""
