"""Results as JSON, terminal text, Markdown and HTML. Each escapes the text that a result holds."""
