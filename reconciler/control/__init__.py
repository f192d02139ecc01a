"""The service behind the commands: accept, plan, apply and read. It never prints."""
