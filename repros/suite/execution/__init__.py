"""Ranks, and the devices that they run on. It reports what each rank did, and judges nothing."""
