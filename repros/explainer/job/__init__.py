"""Explain a job of several processes: `inside` runs in each of them, and `outside` joins what they send."""
