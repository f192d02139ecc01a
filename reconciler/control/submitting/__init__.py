"""`run`, `cancel`, `retry` and `wait`: what people do with jobs directly, with no commit."""
