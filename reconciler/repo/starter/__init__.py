"""The starter repo that `init` writes, and the comment that its CI posts."""
