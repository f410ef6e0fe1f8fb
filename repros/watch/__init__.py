"""Start a job, enter each of its Pythons, and turn what torch does into typed events. It diagnoses nothing.

A *subscriber* handles events, and imports only `api`. A *block* is a span of time in which they are delivered, such as
one `with explain()`. A *source* is a set of patches that emits some of the events. Every subscriber and every source
runs under a `Guard`, so that an error of ours switches that part off and never reaches the job.

Importing this package does not import torch.
"""
