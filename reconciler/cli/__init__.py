"""The command line: arguments, prompts and printing. The work is done in `control`."""
