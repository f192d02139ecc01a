"""Who gets which GPUs: fair share, fit, packing, reclaim and held room."""
