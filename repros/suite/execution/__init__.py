"""Processes, and the devices that they run on. It tells what each rank did, and judges nothing."""
