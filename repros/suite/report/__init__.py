"""Results as JSON, terminal text, Markdown and HTML. Text from a result stays text in all of them."""
