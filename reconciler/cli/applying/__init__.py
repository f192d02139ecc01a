"""Commands that preview a change and make it: `plan`, `apply`, `down` and `cordon`."""
