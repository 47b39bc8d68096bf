"""Adapters that a caller names. The name, the server and the files are not trusted, and no login is used."""
