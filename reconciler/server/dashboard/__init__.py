"""The read-only web pages of `serve`."""
