"""Users' files and code, the URLs that they name, and the console."""
