"""What all commands share: options, prompts, errors, help and printing."""
