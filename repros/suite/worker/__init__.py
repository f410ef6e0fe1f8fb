"""The process that imports torch, where execution and judging meet. It may run in another release's environment."""
