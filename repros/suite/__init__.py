"""From a selector to verdicts.

A *case* is one reported failure. Each of its *variants* (a failure, a fix or a control) runs in some *setups*, and one
variant in one setup is a *trial*. The *caller* (`runner`) needs no torch, and sends trials to a *worker*, which imports
torch once and forks the *ranks*. Ranks are *kept* from trial to trial, or *fresh* for each. A trial is judged against a
*reference*: the same mathematics in one process. An outcome other than the expected one is a *surprise*.

A worker may run on Python 3.10 with no package but torch, so this file imports nothing.
"""
