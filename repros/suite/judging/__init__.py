"""From what a step did to a verdict: evidence, references and their comparison. It starts no process."""
