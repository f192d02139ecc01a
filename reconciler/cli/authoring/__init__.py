"""Commands that write and check a repo: `init`, `import`, `submit`, `delete`, `prune` and `validate`."""
