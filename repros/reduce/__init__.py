"""From a failing job to a small script that shows the same fault.

- A **program** is a list of statements: the job's calls of torch, with its backward passes and steps. Some **open** a
  region, such as a checkpoint or `no_grad`, that later ones are within.
- A **leaf** is a tensor that no statement makes, and that the script fills itself. So to drop a statement is to turn
  its results into leaves.
- A **fault** marks the statements that are to blame, and tells whether a program still shows it.
- A **trial** is one run of a program's script, in a fork of a Python that has imported torch.

`inside/` runs in the job's Python. The rest needs no torch.
"""
