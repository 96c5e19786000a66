"""The `cleanpod` command. No script imports it."""
