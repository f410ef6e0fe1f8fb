"""From a selector to verdicts. Workers import parts of this package, so this file imports nothing."""
