"""Record a training, run its references, and compare them to reach a verdict. It starts no process."""
