"""What the commands do, apart from arguments and printing: write the repo, plan, apply, serve and read."""
