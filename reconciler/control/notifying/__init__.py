"""Notifications, which `serve` sends. Start at `notifier`.

`notices` turns events into lines of text, `outbox` says when each receiver gets its lines, and `addresses` sends them.
"""
