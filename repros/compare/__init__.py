"""Run a job twice, and find the first place where the inputs agree and the results do not.

- A **side** is one way to run the job: a command in an environment.
- A **sketch** is a few numbers that tell how far apart two tensors are.
- A **result** is what a step leaves behind, in any release: a model's output, the loss, gradients and weights. Only a
  difference that reaches a result counts, since sound code may get there in many ways.
- A **recording** holds the sketch of each result. If two are not the same, there follows a **closer look**, which also
  holds each call of a torch function and each gradient in between. The first side **leads**, and keeps its tensors.
  The second **follows**: it takes the leader's values for each result, and for each call that agrees within rounding.
  So rounding never adds up, and every stage is judged by its own inputs.
- A **nudge** is a rounding error of our own. What a nudged run of the first side changes as much is rounding too.

`inside/` runs in the job. The rest needs no torch.
"""
