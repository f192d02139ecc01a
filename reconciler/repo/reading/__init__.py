"""From a folder or a commit to YAML documents whose values are the text that was typed."""
