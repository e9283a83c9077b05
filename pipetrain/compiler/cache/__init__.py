"""Keeps captured graphs and plans on disk, so that a later start need not make them again."""


class NotCached(Exception):
    """No key covers it, or the format cannot hold it. The message is a clause that says why."""
