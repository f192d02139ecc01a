"""What all commands share: options, errors, help and printing."""
