"""Start a job, call a function in each of its Pythons once that has imported torch, and carry messages back.

- A **task** names that function. `startup` waits for torch in each Python, and `process` then calls it.
- A **message** is a JSON dictionary. It travels over a `link` to the `collector`, which gives it to a callback.
- The `supervisor` runs a whole command in this way, and `section` a part of the running process.
- A `limit` ends a command early, by `parking` each of its Pythons.

Three keys of a message have a meaning here. `steps` counts a process's training steps, to which the collector adds
those of earlier jobs. `notes` lists what was not watched, and comes with `broken` if an error of ours is the cause. No
such error may reach the job.
"""
