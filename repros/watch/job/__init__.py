"""Watch every Python of a job from outside, and gather what they find."""
